import os

import pytest
from hypothesis import settings

# Tests run in parallel, and their matrices are too small to gain from threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A small, valid study in the working directory."""
    from studies import StudyDirectory

    monkeypatch.chdir(tmp_path)
    return StudyDirectory(tmp_path)
