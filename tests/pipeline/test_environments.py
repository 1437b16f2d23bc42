"""The files in envs/, which CI does not build."""

import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
import yaml
from packaging.requirements import Requirement

from brainvote.bundle import BUNDLE_DIRECTORY, ENVIRONMENT_DIRECTORY, PACKAGE_DIRECTORY
from brainvote.utils.environment import link_package

# Only the launcher needs these.
LAUNCHER_PACKAGES = {
    "snakemake",
    "snakemake-interface-executor-plugins",
    "snakemake-interface-logger-plugins",
    "rich",
}


def read_environment(name):
    return yaml.safe_load((ENVIRONMENT_DIRECTORY / f"{name}.yaml").read_text())


def read_pins(name):
    return dict(pin.split("==") for pin in read_environment(name)["dependencies"][-1]["pip"])


@pytest.mark.parametrize("name", ["brainvote", "fsl", "spm"])
def test_environment_pins_every_dependency_consistently_and_within_bounds(name):
    project = tomllib.loads((BUNDLE_DIRECTORY / "pyproject.toml").read_text())["project"]
    pinned_versions = read_pins(name)
    for requirement in map(Requirement, project["dependencies"]):
        assert (
            requirement.name in LAUNCHER_PACKAGES
            or pinned_versions[requirement.name] in requirement.specifier
        )
    assert pinned_versions.items() <= read_pins("brainvote").items()
    assert read_environment(name)["variables"] == read_environment("brainvote")["variables"]


def test_environment_variables_make_this_copy_of_brainvote_importable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = read_environment("brainvote")["variables"]
    stale_link = tmp_path / variables["PYTHONPATH"] / "brainvote"
    stale_link.parent.mkdir(parents=True)
    stale_link.symlink_to(tmp_path / "uninstalled")
    link_package()
    script = "import brainvote.bundle as b, importlib.metadata as m\n"
    script += "print(b.PACKAGE_DIRECTORY, m.version('brainvote'))"
    output = subprocess.check_output([sys.executable, "-SPc", script], env=variables, text=True)
    assert output == f"{PACKAGE_DIRECTORY} {version('brainvote')}\n"
