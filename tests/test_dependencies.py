"""pyproject.toml declares every third-party package that the source imports."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from brainvote.bundle import BUNDLE_DIRECTORY, PACKAGE_DIRECTORY, RULE_DIRECTORY, SNAKEFILE

# A regular expression, because the ast module cannot parse rule files.
IMPORT_PATTERN = re.compile(
    r"^ *(?:import (\w+)[\w.]*(?: as \w+)?(?: *#.*)?$|from (\w+)[\w.]* import )", re.MULTILINE
)
RUNTIME_EXTRAS = ("dwi", "slurm", "cluster")


def list_imported_packages():
    paths = [SNAKEFILE, *RULE_DIRECTORY.rglob("*.smk"), *PACKAGE_DIRECTORY.rglob("*.py")]
    matches = (match for path in paths for match in IMPORT_PATTERN.finditer(path.read_text()))
    return {match[1] or match[2] for match in matches} - sys.stdlib_module_names - {"brainvote"}


def test_every_imported_package_is_declared():
    project = tomllib.loads((BUNDLE_DIRECTORY / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + [
        requirement
        for extra in RUNTIME_EXTRAS
        for requirement in project["optional-dependencies"][extra]
    ]
    declared = {canonicalize_name(Requirement(requirement).name) for requirement in requirements}
    distributions = packages_distributions()
    imported = list_imported_packages()
    assert {"numpy", "sklearn", "dipy"} <= imported
    undeclared = [
        package
        for package in sorted(imported)
        if declared.isdisjoint(map(canonicalize_name, distributions.get(package, [package])))
    ]
    assert undeclared == []
