import subprocess
import sys
from pkgutil import resolve_name

import pytest

from brainvote.experiment.definition import TRANSFORMER_CLASS_PATHS
from brainvote.models.registry import MODELS, ModelFamily
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.selection.registry import SELECTORS, Selector
from brainvote.tasks.base import Task
from brainvote.tasks.registry import TASKS

ENTRIES = [
    pytest.param(entry, protocol, id=name)
    for registry, protocol in [(TASKS, Task), (MODELS, ModelFamily), (SELECTORS, Selector)]
    for name, entry in registry.items()
]


@pytest.mark.parametrize(("entry", "protocol"), ENTRIES)
def test_entry_loads_class_with_protocol_methods(entry, protocol):
    method_names = {name for name in vars(protocol) if not name.startswith("_")}
    assert method_names
    assert method_names <= set(dir(entry.load_class()))


@pytest.mark.parametrize("class_path", TRANSFORMER_CLASS_PATHS.values())
def test_transformer_provides_preprocessed_features(class_path):
    assert issubclass(resolve_name(class_path), PreprocessedFeatures)


def test_importing_registries_imports_no_solver():
    script = (
        "import sys, brainvote.tasks.registry, brainvote.models.registry, "
        "brainvote.selection.registry; print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    entries = [*TASKS.values(), *MODELS.values(), *SELECTORS.values()]
    solver_modules = {entry.class_path.partition(":")[0] for entry in entries}
    assert not modules & {*solver_modules, "numba", "scipy", "sklearn"}
