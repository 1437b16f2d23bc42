"""The contract with Snakemake's undocumented API: each test fails if a hook has no effect."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from brainvote.bundle import BUNDLE_DIRECTORY, RULE_DIRECTORY, SNAKEFILE
from brainvote.pipeline.snakemake_adapter import has_executor, has_user_profile, parse_command_line

# `step` stands for a brainvote rule, and `foreign` for a rule of an importing workflow.
WORKFLOW = """
import json
from contextlib import contextmanager
from brainvote.pipeline.snakemake_adapter import WorkflowAdapter
from brainvote.utils.errors import JobError

adapter = WorkflowAdapter(workflow)

def record(**values):
    with open("observations.jsonl", "a") as file:
        print(json.dumps(values, default=str), file=file)

@contextmanager
def wrap_run(run):
    if config.get("reject"):
        raise JobError("Rejected by the hook.")
    record(jobs=[[job.outputs, job.params["tracked"]] for job in run.jobs], uses_lock=run.uses_lock)
    record(uses_cluster=adapter.uses_cluster, is_touch_run=adapter.is_touch_run)
    record(was_locked=any(run.lock_directory.glob("*")))
    output_record = run.read_record("removed.txt")
    record(planned_outputs=sorted(run.planned_outputs))
    record(output=output_record and vars(output_record))
    run.delete_record("removed.txt")
    with run.acquire_lock():
        record(is_locked=any(run.lock_directory.glob("*")))
        record(cached_path_count=len(workflow.iocache.exists_local))
        yield

adapter.install_hooks(": step", wrap_run)
record(**{name: getattr(adapter, name) for name in (
    "is_main_process", "is_cluster_job", "is_module", "config_files", "config_overrides",
    "uses_cache", "uses_conda",
)})
logger.info("Message from the Snakefile.")

rule all:
    input: "step.txt", "foreign.txt"

rule step:
    output: "{name,step|removed}.txt"
    log: "{name}.log"
    params:
        tracked=lambda wildcards: str(config.get("tracked", "")),
        untracked=lambda wildcards, input, output: str(config.get("untracked", "")),
    conda: "environment.yaml"
    shell: ": step; echo step >> executed; touch {output}; bash action.sh"

rule foreign:
    output: "foreign.txt"
    shell: "echo foreign >> executed; touch {output}"

onstart:
    record(cleared_path_count=len(workflow.iocache.exists_local))

onsuccess:
    logger.info("Message from a handler.")
    record(has_updated=adapter.has_updated(["step.txt", "foreign.txt"]))
"""
# The hooks change Snakemake's modules, so each run has its own process.
DRIVER = """
import json, os, signal, sys
from brainvote.pipeline.snakemake_adapter import run_snakemake

signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["SNAKEMAKE_PID"] = str(os.getpid())
events = []

class Listener:
    def __getattr__(self, name):
        return lambda *values, **named: events.append([name, *values, *named.values()])

flags = [*sys.argv[2:], "--cores=1", "--scheduler=greedy"]
result = run_snakemake(flags, lambda _: Listener(), count_only=sys.argv[1] == "True")
print(json.dumps({"events": events, **vars(result)}, default=vars))
"""


@pytest.fixture(autouse=True)
def workflow_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Snakefile").write_text(WORKFLOW)
    Path("environment.yaml").write_text("dependencies: []")
    Path("action.sh").touch()


def run_workflow(*flags, count_only=False):
    """Return the `LaunchResult` fields, the listener's events and the Snakefile's observations."""
    for name in ("executed", "observations.jsonl"):
        Path(name).write_text("")
    command = [sys.executable, "-c", DRIVER, str(count_only), *flags]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout.splitlines()[-1])
    for line in Path("observations.jsonl").read_text().splitlines():
        result |= json.loads(line)
    return result | {
        "executed": set(Path("executed").read_text().split()),
        "stderr": process.stderr,
    }


def list_events(result, name):
    return [arguments for event, *arguments in result["events"] if event == name]


def test_version_range_is_the_installed_minor_version():
    project = tomllib.loads((BUNDLE_DIRECTORY / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    (specifier,) = (entry.specifier for entry in requirements if entry.name == "snakemake")
    installed = Version(version("snakemake"))
    assert installed in specifier
    assert f"{installed.major}.{installed.minor + 1}" not in specifier
    assert f"{installed.major}.{installed.minor - 1}.99" not in specifier


def test_rule_files_use_snakemake_only_through_the_adapter():
    """import-linter enforces this for the package, but cannot parse rule files."""
    pattern = r"(?<![\w./])workflow\.\w|(?:from|import) snakemake"
    for path in [SNAKEFILE, *RULE_DIRECTORY.glob("*.smk")]:
        assert not re.findall(pattern, path.read_text()), path


def test_run_is_wrapped_and_reported_to_the_listener():
    Path("other.yaml").write_text("key: 1")
    result = run_workflow("--configfile", "other.yaml", "--config", "tracked=a")
    expected = {
        **{"exit_status": 0, "is_complete": True, "job_count": 3, "has_updated": True},
        **{"jobs": [[["step.txt"], "a"]], "uses_lock": True, "was_locked": False},
        **{"is_locked": True, "uses_cluster": False, "is_touch_run": False, "is_module": False},
        **{"is_main_process": True, "is_cluster_job": False, "config_overrides": {"tracked": "a"}},
        **{"uses_cache": False, "uses_conda": False, "stderr": ""},
    }
    assert {key: result[key] for key in expected} == expected
    assert [Path(path).name for path in result["config_files"]] == ["other.yaml"]
    assert result["cached_path_count"] > result["cleared_path_count"] == 0
    counts = {"step": 1, "foreign": 1, "all": 1, "total": 3}
    assert list_events(result, "handle_planned_jobs") == [[counts]]
    started_jobs = list_events(result, "handle_job_start")
    assert ["step", {"name": "step"}] in [job[1:] for job in started_jobs]
    assert list_events(result, "handle_job_success") == [job[:1] for job in started_jobs]
    first_message, *other_messages = list_events(result, "handle_message")
    assert first_message == ["Message from the Snakefile.", False]
    assert all(".snakemake.log" in message for message, _ in other_messages), other_messages
    assert result["events"][-1] == ["close", False]


@pytest.mark.parametrize("backend", ["file", "db"])
@pytest.mark.slow
def test_record_of_an_unplanned_output_is_read_and_deleted(backend):
    flag = f"--persistence-backend={backend}"
    assert run_workflow("removed.txt", "all", flag)["output"] is None
    result = run_workflow(flag)
    assert result["planned_outputs"] == ["foreign.txt", "step.txt"]
    assert result["output"]["command"].startswith(": step")
    assert result["output"]["log_paths"] == ["removed.log"]
    assert run_workflow(flag)["output"] is None


def test_only_params_without_input_and_output_trigger_reruns():
    run_workflow()
    unchanged = run_workflow("--config", "untracked=a")
    assert (unchanged["executed"], unchanged["events"][-1]) == (set(), ["close", True])
    changed = run_workflow("--config", "tracked=a", count_only=True)
    assert (changed["job_count"], changed["is_complete"], changed["executed"]) == (2, False, set())
    assert "jobs" not in changed


@pytest.mark.parametrize("backend", ["file", "db"])
def test_step_without_metadata_reruns_and_foreign_job_does_not(backend):
    for name in ("step.txt", "foreign.txt"):
        Path(name).touch()
    assert run_workflow(f"--persistence-backend={backend}")["executed"] == {"step"}


def test_failed_job_is_reported_to_the_listener():
    Path("action.sh").write_text("exit 3")
    result = run_workflow("step.txt")
    assert (result["exit_status"], result["is_complete"]) == (1, False)
    assert list_events(result, "handle_command_failure") == [[3]]
    (job,), *_ = list_events(result, "handle_job_failures")[0]
    assert (job["rule"], job["log_paths"]) == ("step", ["step.log"])


def test_incomplete_output_of_a_killed_run_is_recomputed():
    Path("action.sh").write_text("kill -KILL $SNAKEMAKE_PID")
    subprocess.run([sys.executable, "-c", DRIVER, "False", "step.txt"], check=False)
    assert Path("step.txt").exists()
    Path("action.sh").write_text("")
    result = run_workflow("step.txt", "--nolock")
    assert result["executed"] == {"step"}
    assert (result["is_complete"], result["has_updated"]) == (False, False)


def test_interrupt_is_reported_to_the_listener():
    Path("action.sh").write_text("kill -INT $SNAKEMAKE_PID; sleep 1")
    result = run_workflow("step.txt")
    assert (result["exit_status"], list_events(result, "handle_interrupt")) == (1, [[]])


def test_job_error_in_the_hook_stops_the_run_with_its_message():
    result = run_workflow("--config", "reject=1")
    errors = [message for message, is_error in list_events(result, "handle_message") if is_error]
    assert (result["exit_status"], result["executed"]) == (1, set())
    assert any("Rejected by the hook." in message for message in errors)
    assert "Traceback" not in "".join(errors)


def test_adapter_reflects_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("SNAKEMAKE_OUTPUT_CACHE", str(tmp_path))
    result = run_workflow("--touch", "--nolock", "--cache")
    keys = ("is_touch_run", "uses_lock", "uses_cache", "has_updated")
    assert [result[key] for key in keys] == [True, False, True, False]
    assert run_workflow("--list-rules", "--sdm", "conda")["uses_conda"]


def test_adapter_detects_an_imported_module():
    shutil.move("Snakefile", "inner.smk")
    Path("Snakefile").write_text('module inner:\n    snakefile: "inner.smk"\nuse rule * from inner')
    assert run_workflow("step.txt")["is_module"]


def test_command_line_and_profiles_are_inspected():
    default = parse_command_line([])
    changed = parse_command_line(["-n", "--nocolor", "--config", "key=1", "--quiet", "all"])
    assert list(vars(default).values()) == [False, False, True, True, False]
    assert list(vars(changed).values()) == [True, True, False, False, True]
    Path("mine").mkdir()
    Path("mine/config.yaml").touch()
    assert (has_user_profile("mine"), has_user_profile("absent")) == (True, False)
    assert (has_executor("local"), has_executor("absent")) == (True, False)
