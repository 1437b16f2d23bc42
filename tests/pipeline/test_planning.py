"""The run state, the output cache, the study snapshot, resources, profiles and the rule graph."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import yaml

from brains import AFFINE, add_atlas, add_diffusion
from brainvote.bundle import PROFILE_DIRECTORY, SNAKEFILE
from brainvote.pipeline.cache import CacheEntry
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.runner import RunState
from brainvote.pipeline.workflow import build_step_resources
from brainvote.utils.errors import JobError
from brainvote.utils.io import get_file_signature
from brainvote.validation import snapshot
from brainvote.validation.inputs import check_study
from runs import ImagingStudy, parse_jobs
from studies import REPOSITORY_ROOT, run_snakemake, save_image


def test_file_changed_during_a_run_stops_its_job(study):
    Path("scan.hdr").write_text("header")
    Path("scan.img").write_text("one subject")
    Path(".snakemake").mkdir()
    job = json.dumps(
        {"settings": {"projection": "scan.hdr", "features": "copy"}, "user_files": ["scan.hdr"]}
    )
    command = [
        sys.executable,
        "-m",
        "brainvote.pipeline.runner",
        "features.extract_skeleton_features",
    ]
    with RunState("host", False, None, {"scan.hdr": get_file_signature("scan.hdr")}).publish():
        RunState.load().require_unchanged_files(["scan.hdr"])
        Path("scan.img").write_text("another subject")
        with pytest.raises(JobError):
            RunState.load().require_unchanged_files(["scan.hdr"])
        process = subprocess.run(command, input=job, capture_output=True, text=True, check=False)
    assert "scan.hdr changed during the run" in process.stderr
    assert not Path("copy").exists()


def test_cache_entry_requires_equal_keys_and_inputs_in_order(study):
    first_input, second_input, file, directory, cache = map(
        Path, ("a", "b", "file", "directory", "cache")
    )
    for path in (directory, cache):
        path.mkdir()
    for path in (first_input, second_input, file, directory / "inner"):
        path.write_text(path.name)
    CacheEntry.from_job(cache, ["step"], [first_input, second_input], [file, directory]).store()
    outputs = [Path("other/file"), Path("other/directory")]
    assert not CacheEntry.from_job(cache, ["step"], [second_input, first_input], outputs).fetch()
    assert not CacheEntry.from_job(
        cache, ["new code"], [first_input, second_input], outputs
    ).fetch()
    entry = CacheEntry.from_job(
        cache, ["step"], [first_input.rename("moved"), second_input], outputs
    )
    assert entry.fetch()
    assert [outputs[0].read_text(), (outputs[1] / "inner").read_text()] == ["file", "inner"]

    entry.path.write_bytes(entry.path.read_bytes().replace(b"innerinner", b"innerouter"))
    assert not entry.fetch()
    assert not [path for path in Path("other").rglob("*") if path.is_file()]
    second_input.write_text("c")
    assert (
        CacheEntry.from_job(cache, ["step"], [Path("moved"), second_input], outputs).path
        != entry.path
    )


def test_snapshot_round_trips_a_study_with_added_fields(study, monkeypatch):
    class Pair(NamedTuple):
        left: Path
        right: frozenset

    @dataclass(frozen=True)
    class Added:
        pairs: dict

    for record_type in (Pair, Added):
        record_type.__module__ = snapshot.__name__
        monkeypatch.setattr(snapshot, record_type.__name__, record_type, raising=False)
    add_atlas(add_diffusion(study))
    study.config["groups"] |= {"tracts": {"regions": "FA", "atlas": "atlas.nii.gz"}}
    study.config["groups"] |= {"scores": {"table": "fa.csv"}}
    study.write()
    checked_study = check_study()
    checked_study.added = [Added({(1, "a"): Pair(Path("x"), frozenset([2.5]))}), np.float32(2)]
    snapshot.save_study(checked_study)
    loaded = snapshot.load_study()
    assert repr(vars(loaded)) == repr(vars(checked_study))
    assert loaded.tbss.files[checked_study.cohort.scans[3]]["FA"] == "dti/sub-03_FA.nii.gz"

    np.savez(snapshot.SNAPSHOT_PATH, layout='{"object": ["subprocess", "Popen", {"parts": {}}]}')
    with pytest.raises(TypeError, match="Unsupported type subprocess"):
        snapshot.load_study()


def test_cached_atlas_is_read_again_after_it_changes(study):
    labels, _ = add_atlas(add_diffusion(study))
    study.config["groups"] = {"tracts": {"regions": "FA", "atlas": "atlas.nii.gz"}}
    study.write()
    before = check_study().imaging_groups["tracts"]
    assert check_study().imaging_groups["tracts"] == before
    save_image("atlas.nii.gz", np.minimum(labels, 7), AFFINE)
    after = check_study().imaging_groups["tracts"]
    assert (before.feature_count, after.feature_count) == (8, 7)
    assert before.atlas_digest != after.atlas_digest


def test_resources_grow_with_the_input_the_folds_and_the_attempt(study):
    with Path("large").open("wb") as file:
        file.truncate(10**8)
    get_resources = partial(build_step_resources, Plan(check_study()))
    for rule in ("cross_validate", "export_features"):
        memory, runtime = get_resources(rule).values()
        assert memory(None, ["large"], 1) > memory(None, ["absent"], 1) + 100
        assert memory(None, [], 2) == 2 * memory(None, [], 1)
        assert runtime(None, 3) == 3 * runtime(None, 1)
    get_repeated_resources = partial(
        build_step_resources, Plan(check_study(overrides={"evaluation": {"repeats": 100}}))
    )
    assert get_repeated_resources("cross_validate")["runtime"](None, 1) > get_resources(
        "cross_validate"
    )["runtime"](None, 1)


def test_cluster_profiles_agree_and_group_existing_rules():
    slurm, generic = (
        yaml.safe_load((PROFILE_DIRECTORY / name / "config.yaml").read_text())
        for name in ("slurm", "cluster-generic")
    )
    assert slurm | {"executor": "cluster-generic"} == generic
    text = "".join(path.read_text() for path in REPOSITORY_ROOT.glob("workflow/rules/*.smk"))
    assert set(slurm["groups"]) <= set(re.findall(r"rule (\w+):", text))
    assert set(slurm["groups"].values()) == set(slurm["group-components"])


def test_dag_flag_prints_only_the_graph(study):
    graph = run_snakemake(study.directory, "--dag").stdout
    assert re.fullmatch(r"digraph \w+ \{[^{}]*cross_validate[^{}]*\}\s*", graph)
    assert not Path("results").exists()


@pytest.mark.slow
def test_rules_of_every_stage_are_in_the_graph_and_pass_lint(tmp_path):
    study = ImagingStudy(tmp_path / "study", tmp_path / "cache")
    graph = run_snakemake(study.directory, "--rulegraph").stdout
    assert all(rule in graph for rule in ("register_scan", "normalize_scan", "write_report"))
    assert "Congratulations" in run_snakemake(study.directory, "--lint").stderr


def test_another_workflow_imports_this_one_as_a_module(study):
    Path("config.yaml").write_text("samples: the importing workflow's own")
    Path("Snakefile").write_text(f"""
rule count_scans:
    input: "results/features"
    output: "count.txt"
    shell: "wc -l < {{input}}/FA.tsv > {{output}}"

module brainvote:
    snakefile: {str(SNAKEFILE)!r}
    config: {study.config!r}

use rule * from brainvote as brainvote_*
""")
    command = [sys.executable, "-m", "snakemake", "count.txt", "-c1", "--scheduler=greedy"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    executed_rules = {job.rule for job in parse_jobs(process.stderr).values()}
    assert executed_rules == {"brainvote_read_features", "brainvote_export_features", "count_scans"}
    assert int(Path("count.txt").read_text()) == 1 + 24
