"""Each edit to a finished study with both imaging stages reruns exactly the affected jobs.

Each test edits its own copy of the study. A new rule goes in one of the tuples below.
"""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from runs import ImagingStudy, parse_jobs, read_cache_hits, read_tables, select_jobs
from studies import REPOSITORY_ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("reruns")]

PER_SCAN_RULES = ("register_scan", "normalize_scan")
# Independent of the cohort.
CONSTANT_RULES = ("copy_template", "prepare_priors")
# These read the labels, and no model's predictions.
LABEL_RULES = (
    "make_outer_splits",
    "describe_classes",
    "make_inner_splits",
    "compute_gram_matrices",
)
# These read the predictions of a branch.
BRANCH_RULES = ("evaluate_branch",)
# These train on all groups, with all grids, for each contrast.
FINAL_MODEL_RULES = ("train_models",)
# These read the primary branch of each contrast.
PRIMARY_BRANCH_RULES = ("compute_importance",)
TABLE_RULES = ("concatenate_tables", "write_report")


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """A study that no test may change. `jobs` holds all of its jobs."""
    directory = tmp_path_factory.mktemp("reruns")
    study = ImagingStudy(directory / "Anna's study", directory / "cache")
    study.jobs = study.run("--cache")
    assert len(select_jobs(study.jobs, *PER_SCAN_RULES)) == 12
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    return finished_study.copy_study(tmp_path)


def select_downstream_of_models(jobs):
    return select_jobs(jobs, *BRANCH_RULES, *FINAL_MODEL_RULES, *PRIMARY_BRANCH_RULES, *TABLE_RULES)


def test_edits_that_change_no_value_rerun_nothing(study):
    study.sheet = study.sheet[::-1].assign(unused="x")
    study.table = study.table[::-1]
    study.write()
    with (study.directory / "config.yaml").open("a") as config:
        config.write("# A comment.\n")
    for path in study.directory.glob("*/*.nii.gz"):
        path.touch()
    assert study.run() == set()


def test_moved_inputs_rerun_only_the_report(study):
    (study.directory / "dti").rename(study.directory / "diffusion")
    (study.directory / "anat").rename(study.directory / "t1")
    (study.directory / "template.nii.gz").rename(study.directory / "target.nii.gz")
    maps = {key: f"diffusion/{{participant_id}}_{key}.nii.gz" for key in ("L1", "L2", "L3")}
    study.config["tbss"] = {"maps": maps, "template": "target.nii.gz"}
    study.config["vbm"]["t1"] = "t1/{participant_id}_T1w.nii.gz"
    study.config["groups"]["scores"]["table"] = "renamed.csv"
    assert study.write().run() == select_jobs(study.jobs, "write_report")


def test_svm_grid_reruns_svms_and_failure_leaves_no_stale_result(study):
    study.config["models"]["svm"]["C"] = [0.01]
    environment = study.inject_statement("cross_validate", "os._exit(1)")
    study.write().read_output(environment=environment, expect_failure=True)
    results = study.directory / "results"
    assert not [*results.glob("report.html"), *results.glob("tables/*")]
    expected = select_jobs(study.jobs, model="svm") | select_downstream_of_models(study.jobs)
    assert study.run() == expected


def test_added_or_replaced_scan_reruns_its_jobs_and_the_cohort_jobs(study):
    study.sheet.loc[6] = study.all_subjects.loc[6]
    for pattern in study.config["tbss"]["maps"].values():
        path, replacement = (
            study.directory / pattern.format(participant_id=name) for name in ("sub-002", "sub-008")
        )
        shutil.copyfile(replacement, path)
        # Older than the results, which Snakemake alone would not notice.
        os.utime(path, (1e9, 1e9))
    added = {job.with_wildcards(scan="sub-007") for job in select_jobs(study.jobs, scan="sub-001")}
    replaced = select_jobs(study.jobs, "register_scan", scan="sub-002")
    cohort_jobs = study.jobs - select_jobs(study.jobs, *PER_SCAN_RULES, *CONSTANT_RULES)
    assert study.write().run("--cache") == added | replaced | cohort_jobs


def test_changed_diagnoses_rerun_learning_and_no_imaging(study):
    # Both classes have their minimum size, so two subjects exchange labels.
    rows = study.sheet.drop_duplicates("diagnosis").index
    study.sheet.loc[rows, "diagnosis"] = study.sheet.loc[rows[::-1], "diagnosis"].to_numpy()
    expected = select_jobs(study.jobs, *LABEL_RULES, "cross_validate")
    assert study.write().run() == expected | select_downstream_of_models(study.jobs)


def test_detected_covariate_refits_no_model_and_family_redraws_the_folds(study):
    study.sheet["AgeAtScan"] = range(60, 66)
    rules = ("make_covariate_terms", "describe_classes", *BRANCH_RULES, *TABLE_RULES)
    assert study.write().run("--dry-run") == select_jobs(study.jobs, *rules)

    del study.sheet["AgeAtScan"]
    # Both classes have their minimum size, so the family has one subject of each.
    study.sheet.loc[study.sheet.drop_duplicates("diagnosis").index, "Family_ID"] = "twins"
    expected = select_jobs(study.jobs, *LABEL_RULES, "cross_validate")
    assert study.write().run("--dry-run") == expected | select_downstream_of_models(study.jobs)


def test_added_contrast_runs_only_its_branch(study):
    study.config["contrasts"].append(["AD", "HC"])
    existing_branch = select_jobs(study.jobs, contrast="HC-vs-AD")
    new_branch = {job.with_wildcards(contrast="AD-vs-HC") for job in existing_branch}
    summary_jobs = select_jobs(study.jobs, *PRIMARY_BRANCH_RULES, *TABLE_RULES)
    assert study.write().run() == new_branch | summary_jobs
    assert list(study.directory.rglob("AD-vs-HC*"))
    study.config["contrasts"].pop()
    assert study.write().run() == summary_jobs
    assert not list(study.directory.rglob("AD-vs-HC*"))


def test_forest_code_reruns_forests_and_unreached_code_reruns_nothing(study, tmp_path):
    study.root = tmp_path / "checkout"
    for name in ("workflow", "envs"):
        shutil.copytree(REPOSITORY_ROOT / name, study.root / name)
    shutil.copy(REPOSITORY_ROOT / "Snakefile", study.root)
    edits = {
        "models/forest": "EDITED = True",
        "models/svm": "# A comment.",
        "models/registry": "EDITED = True",
        "pipeline/steps/tbss": "def unused_helper(): ...",
    }
    for module, line in edits.items():
        with (study.root / f"workflow/brainvote/{module}.py").open("a") as source:
            source.write(f"{line}\n")
    expected = select_jobs(study.jobs, model="forest") | select_downstream_of_models(study.jobs)
    assert study.run() == expected


def test_added_balancing_runs_its_branch_and_edited_table_reruns_its_readers(study):
    study.config["ensemble"]["balancing"].append("iht")
    existing_branch = select_jobs(study.jobs, balancing="none")
    branch = {job.with_wildcards(balancing="iht") for job in existing_branch}
    (split_job,) = select_jobs(branch, "make_inner_splits")
    branch = branch - {split_job} | {split_job._replace(rule="undersample_folds")}
    assert study.write().run() == branch | select_jobs(study.jobs, *TABLE_RULES)
    jobs = study.jobs | branch

    study.table.loc[1, "a"] = 9
    assert study.write().run() == (
        select_jobs(jobs, group="scores")
        | select_jobs(jobs, group="concatenation")
        | select_jobs(jobs, balancing="iht")
        | select_jobs(jobs, "export_features")
        | select_downstream_of_models(jobs)
    )


def wait_until_exists(path, process):
    """Wait for `path` while `process` runs. Return a future of the process's output."""
    future = ThreadPoolExecutor(1).submit(lambda: process.communicate()[0])
    while not path.exists():
        assert not future.done(), future.result()
        time.sleep(0.1)
    return future


def test_killed_run_resumes_and_gives_the_same_tables_from_cached_scans(study, tmp_path):
    runner = study.copy_inputs(tmp_path / "clean")
    # This job hangs while writing, with a partial output and a temporary file.
    statement = (
        "import tempfile, numpy; numpy.savez = lambda file, **_: "
        "(file.touch(), tempfile.mkstemp(), open('hanging', 'w'), time.sleep(600))"
    )
    environment = {"TMPDIR": str(tmp_path)}
    injection = runner.inject_statement("project_measure", statement)
    process = runner.start("--cache", environment=environment | injection, start_new_session=True)
    try:
        future = wait_until_exists(runner.directory / "hanging", process)
        assert "another brainvote run" in runner.read_output("--cache", expect_failure=True)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
    output = future.result()
    finished_jobs = {
        job for job_id, job in parse_jobs(output).items() if f"jobid: {job_id} (Rule" in output
    }
    assert len(finished_jobs) > 10
    assert list(runner.directory.glob("results/**/.partial-*"))
    assert list(tmp_path.glob("brainvote-*/*"))

    assert runner.run("--cache", environment=environment) == study.jobs - finished_jobs
    assert read_tables(runner.directory) == read_tables(study.directory)
    assert not [*runner.directory.glob("results/**/.partial-*"), *tmp_path.glob("brainvote-*")]
    cache_hits = read_cache_hits(runner.directory, *PER_SCAN_RULES)
    assert list(cache_hits.values()) == [True] * 2 * len(study.sheet)


def test_cache_key_depends_on_values_and_not_on_names(study, tmp_path):
    runner = study.copy_inputs(tmp_path / "swapped")
    for first in list(runner.directory.glob("*/sub-001_*")):
        second = first.with_name(first.name.replace("001", "003"))
        first.rename(tmp_path / "temporary")
        second.rename(first)
        (tmp_path / "temporary").rename(second)
    targets = ["results/work/tbss/scans/sub-001_FA.nii.gz", "results/vbm/maps/sub-001_GM.nii.gz"]
    runner.run(*targets, "--cache")
    assert list(read_cache_hits(runner.directory, *PER_SCAN_RULES).values()) == [True, True]
    shutil.rmtree(study.cache_directory)
    for target in targets:
        same_values, same_name = (
            (study.directory / target.replace("001", number)).read_bytes()
            for number in ("003", "001")
        )
        assert same_values == (runner.directory / target).read_bytes() != same_name


def test_results_without_metadata_are_recomputed(study):
    shutil.rmtree(study.directory / ".snakemake")
    assert study.run("--dry-run") == study.jobs


def test_removed_scan_and_stage_leave_no_results(study):
    # The added subject keeps the excluded subject's class at its minimum size.
    study.sheet.loc[6] = study.all_subjects.loc[6]
    study.sheet.loc[6, "diagnosis"] = study.sheet.loc[0, "diagnosis"]
    study.config["exclude"] = ["sub-001"]
    del study.config["groups"]["RD"]
    (study.directory / "results/tbss/notes.txt").write_text("Written by the user.")
    study.write().run("results/work/features/scores.npz")
    mapped_subjects = {path.name[:7] for path in study.directory.glob("results/vbm/maps/*")}
    assert mapped_subjects == set(study.all_subjects["participant_id"][1:6])
    remaining_names = {path.name for path in study.directory.glob("results/tbss/*")}
    assert remaining_names == {"template.nii.gz", "notes.txt"}
    for pattern in ("results/**/sub-001*", "logs/**/sub-001*", "results/work/**/RD*"):
        assert not list(study.directory.glob(pattern))
    assert (study.directory / "results/work/tbss/scans/sub-002_FA.nii.gz").exists()
