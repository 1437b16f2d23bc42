"""The step framework: typed arguments, code hashes and the imports of a job."""

import inspect
import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest

from brainvote.bundle import RULE_DIRECTORY, SNAKEFILE
from brainvote.pipeline.step import STEPS, FileParameter, decode_arguments, encode_settings
from brainvote.pipeline.workflow import get_step
from brainvote.utils import hashing


class Side(Enum):
    LEFT = "left"


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Stage:
    path: Path
    grid: Mapping[str, Sequence[Any]]
    side: Side | None = None


@dataclass(frozen=True)
class ExampleSettings:
    stages: tuple[Stage, ...]
    pair: tuple[str, Interval]
    folds: int | list[int]
    names: dict[int, Literal["a", "b"]]


def run_example(
    stages: tuple[Stage, ...],
    pair: tuple[str, Interval],
    folds: int | list[int],
    names: dict[int, Literal["a", "b"]],
    single: Path,
    optional: Path | None,
    several: list[Path],
) -> None: ...


def test_settings_dataclass_reaches_the_step_with_its_types():
    stages = (Stage(Path("a"), {"C": [1, 0.5]}, Side.LEFT), Stage(Path("b"), {}))
    settings = ExampleSettings(stages, ("ci", Interval(0, 0.5)), [0, 1], {3: "a"})
    values = json.loads(encode_settings(settings).arguments)
    assert repr(ExampleSettings(**decode_arguments(run_example, values, {}))) == repr(settings)


def test_files_reach_parameters_of_the_same_name():
    files = {"single": ["a"], "optional": [], "several": ["b"], "dependency": ["c"]}
    expected = {"single": Path("a"), "optional": None, "several": [Path("b")]}
    assert decode_arguments(run_example, {}, files) == expected


@pytest.mark.parametrize(
    ("settings", "files", "expected"),
    [
        ({"folds": "3"}, {}, "parameter folds: expected int | list[int], got '3'"),
        ({"names": {"1": "c"}}, {}, "parameter names"),
        ({"fold": 3}, {}, "has no parameter fold"),
        ({}, {"single": ["a", "b"]}, "parameter single"),
        ({"single": "a"}, {"single": ["a"]}, "both a file and a setting"),
    ],
)
def test_mismatched_argument_is_rejected_by_name(settings, files, expected):
    with pytest.raises(TypeError, match=re.escape(expected)):
        decode_arguments(run_example, settings, files)


def test_file_parameter_gives_paths_to_the_step_and_digests_to_snakemake():
    def encode_files(first, second):
        files = {"L1": FileParameter.from_path(*first), "L2": FileParameter.from_path(*second)}
        return encode_settings({"files": files})

    original = encode_files(("a.nii", "1"), ("b.nii", "2"))
    assert json.loads(original.arguments)["files"] == {"L1": "a.nii", "L2": "b.nii"}
    assert original.user_files == ["a.nii", "b.nii"]
    assert original.fingerprint == encode_files(("moved.nii", "1"), ("b.nii", "2")).fingerprint
    assert original.fingerprint != encode_files(("b.nii", "2"), ("a.nii", "1")).fingerprint


def clear_hash_caches():
    for function in vars(hashing).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


SOURCES = {
    "steps/example.py": '''
from brainvote.imported import first, second
from brainvote.planning import get_value
from brainvote.steps.sibling import shared_helper

LIMIT = "limit"

def get_settings(): return get_value("settings")

def helper():
    from brainvote import lazy
    return LIMIT, shared_helper()

@step(get_settings, minutes="minutes")
def run_step():
    """docstring"""
    from brainvote.registry import load
    return helper(), first, "body"  # comment

def run_other_step():
    from brainvote import unused
    return "other step"
''',
    "steps/sibling.py": 'def shared_helper(): return "shared"\ndef other(): return "unshared"',
    "lazy.py": "from brainvote.transitive import value",
    **{
        f"{name}.py": f'value = "{name} module"'
        for name in ("imported", "planning", "transitive", "registry", "unused", "dynamic")
    },
}


@pytest.mark.parametrize(
    ("text", "changes_hash"),
    [
        *((f'"{text}"', True) for text in ("body", "limit", "shared")),
        *((f"{name} module", True) for name in ("imported", "transitive", "dynamic")),
        *((f'"{text}"', False) for text in ("settings", "minutes", "other step", "unshared")),
        *((f"{name} module", False) for name in ("planning", "registry", "unused")),
        *((text, False) for text in ("docstring", "comment", "second")),
    ],
)
def test_function_hash_covers_exactly_the_reachable_code(tmp_path, monkeypatch, text, changes_hash):
    def compute_hash(replacement):
        for name, source in SOURCES.items():
            (tmp_path / name).write_text(source.replace(text, replacement))
        clear_hash_caches()
        digest = hashing.compute_function_hash(
            "brainvote.steps.example", "run_step", "brainvote.dynamic"
        )
        clear_hash_caches()
        return digest

    (tmp_path / "steps").mkdir()
    monkeypatch.setattr(hashing, "PACKAGE_DIRECTORY", tmp_path)
    assert text in "".join(SOURCES.values())
    assert (compute_hash(text) != compute_hash(f"{text[:2]}edited{text[2:]}")) == changes_hash


def test_library_upgrade_changes_the_hash_of_its_importers(tmp_path, monkeypatch):
    def compute_hashes():
        clear_hash_caches()
        names = ("imaging.tbss.builtin", "utils.io")
        return [hashing.compute_code_hash(f"brainvote.{name}") for name in names]

    before = compute_hashes()
    (tmp_path / "picsl_greedy-99.dist-info").mkdir()
    (tmp_path / "picsl_greedy-99.dist-info/METADATA").write_text("Name: picsl-greedy\nVersion: 99")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        after = compute_hashes()
    assert compute_hashes() == before
    assert (after[0] != before[0], after[1] != before[1]) == (True, False)


def test_each_rule_has_one_step_whose_annotations_resolve():
    text = "".join(path.read_text() for path in RULE_DIRECTORY.glob("*.smk"))
    rule_names = [name for name in re.findall(r"rule (\w+):", text) if name != "all"]
    for directive in ("get_step_params", "get_step_resources"):
        assert re.findall(rf'{directive}\("(\w+)"\)', text) == rule_names
    assert re.findall(r'"logs/(\w+)', text) == rule_names
    for name in rule_names:
        function = get_step(name).function
        assert decode_arguments(function, {}, {}) == {}
        assert inspect.signature(function).parameters.keys() < function.__annotations__.keys()
    assert sorted(STEPS) == sorted(rule_names)


def list_imported_modules(script):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules))\n{script}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return set(process.stdout.splitlines()[-1].split())


def test_step_modules_import_neither_the_input_check_nor_heavy_libraries():
    modules = list_imported_modules(
        "import pkgutil, brainvote.pipeline.runner, brainvote.pipeline.steps as steps\n"
        "for module in pkgutil.iter_modules(steps.__path__, steps.__name__ + '.'):\n"
        "    __import__(module.name)"
    )
    assert "brainvote.pipeline.steps.report" in modules
    libraries = {"jsonschema", "matplotlib", "nibabel", "numba", "pandas", "scipy", "snakemake"}
    assert modules.isdisjoint({*libraries, "brainvote.validation.inputs"})


def test_planning_imports_no_solver(study):
    study.config["selection"] = {}
    study.write()
    flags = ["--dry-run", f"--snakefile={SNAKEFILE}"]
    modules = list_imported_modules(f"from snakemake.cli import main; main({flags})")
    assert "brainvote.pipeline.plan" in modules
    assert modules.isdisjoint({"matplotlib", "numba", "scipy.stats", "sklearn"})
