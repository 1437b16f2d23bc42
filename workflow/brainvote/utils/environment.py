"""Library versions, and the conda environments of envs/, which do not include brainvote itself."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import yaml

from brainvote.bundle import ENVIRONMENT_DIRECTORY, PACKAGE_DIRECTORY
from brainvote.utils.io import STATE_DIRECTORY

# Libraries that can affect a result, spelled as in a methods section.
_REPORTED_LIBRARIES = (
    "brainvote",
    "Snakemake",
    "NumPy",
    "SciPy",
    "pandas",
    "scikit-learn",
    "Numba",
    "NiBabel",
    "Nilearn",
)
# The PYTHONPATH of each environment in envs/.
_PACKAGE_LINK_DIRECTORY = STATE_DIRECTORY / "package"


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and the reported libraries, by name.

    Libraries that are not installed are omitted: a job's conda environment has no Snakemake.
    """
    versions = {"Python": platform.python_version()}
    for name in _REPORTED_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def link_package() -> None:
    """Make this copy of brainvote, and no sibling package, importable in the conda environments."""
    # The report reads the package version through importlib.metadata.
    metadata_path = _PACKAGE_LINK_DIRECTORY / "brainvote.dist-info" / "METADATA"
    metadata_path.parent.mkdir(parents=True, exist_ok=True)
    metadata_path.write_text(f"Name: brainvote\nVersion: {version('brainvote')}\n")
    link_path = _PACKAGE_LINK_DIRECTORY / "brainvote"
    if link_path.resolve() != PACKAGE_DIRECTORY:
        link_path.unlink(missing_ok=True)
        link_path.symlink_to(PACKAGE_DIRECTORY)


def read_conda_dependencies() -> dict[str, Any]:
    """Return the `dependencies` list of each environment in envs/, by environment name."""
    return {
        path.stem: yaml.safe_load(path.read_bytes())["dependencies"]
        for path in sorted(ENVIRONMENT_DIRECTORY.glob("*.yaml"))
    }
