"""The Snakefiles' functions: load the plan, install the run hooks, and build rule directives."""

import hashlib
import json
import math
import os
import re
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from tempfile import TemporaryDirectory
from typing import Any

from brainvote.bundle import ENVIRONMENT_DIRECTORY
from brainvote.config.loading import list_enabled_studies
from brainvote.pipeline import paths, steps
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.runner import (
    RUN_LOCK_PATH,
    RunState,
    acquire_run_lock,
    remove_temporary_files,
)
from brainvote.pipeline.snakemake_adapter import PendingRun, WorkflowAdapter
from brainvote.pipeline.step import (
    STEPS,
    EncodedSettings,
    Step,
    Wildcards,
    decode_arguments,
    encode_settings,
)
from brainvote.utils.cache_home import get_cache_home
from brainvote.utils.environment import link_package
from brainvote.utils.errors import InputError, JobError
from brainvote.utils.hashing import compute_function_hash
from brainvote.utils.io import get_file_signature, remove_path
from brainvote.validation.inputs import Study, check_study
from brainvote.validation.snapshot import load_study, save_study

_RUNNER_COMMAND = "python3 -P -m brainvote.pipeline.runner"
STEP_COMMAND = _RUNNER_COMMAND + " {params.step} <<< {params.job:q} &> {log:q}"
# For a step whose output must reach the terminal as well as the log.
ECHOED_STEP_COMMAND = _RUNNER_COMMAND + " {params.step} <<< {params.job:q} 2>&1 | tee {log:q} >&2"

BRAINVOTE_ENVIRONMENT = str(ENVIRONMENT_DIRECTORY / "brainvote.yaml")
FSL_ENVIRONMENT = str(ENVIRONMENT_DIRECTORY / "fsl.yaml")
SPM_ENVIRONMENT = str(ENVIRONMENT_DIRECTORY / "spm.yaml")

_CACHE_VARIABLE = "SNAKEMAKE_OUTPUT_CACHE"


def load_plan(adapter: WorkflowAdapter, config: Mapping[str, Any]) -> Plan:
    """Check the study in the working directory and return its plan, or exit with its errors.

    `config` is the Snakefile's global. A cluster job loads the main process's snapshot instead.
    """
    if adapter.is_cluster_job:
        return Plan(load_study())
    try:
        return Plan(_check_configured_study(adapter, config))
    except (InputError, JobError) as error:
        # Snakemake prints any other exception with a traceback.
        sys.exit(f"\n{error}\n{_describe_earlier_results()}")


def _describe_earlier_results() -> str:
    """Return a warning if a rejected study has results of an earlier run, or else nothing."""
    result_paths = map(Path, (paths.REPORT, paths.get_table_path("summary"), paths.MODEL))
    if not (path := next(filter(Path.is_file, result_paths), None)):
        return ""
    return (
        f"\nresults/ is out of date: {path} is from an earlier run, on "
        f"{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d at %H:%M}, and does not reflect "
        "the current config and data. Correct the errors above, and run again.\n"
    )


def _check_configured_study(adapter: WorkflowAdapter, config: Mapping[str, Any]) -> Study:
    if not adapter.is_module:
        return check_study(adapter.config_files, adapter.config_overrides)
    if not config:
        return check_study()
    # A module's `config` replaces config.yaml, which may belong to the importing workflow.
    with TemporaryDirectory() as directory:
        path = Path(directory, "the module's config")
        path.write_text(json.dumps(config, default=str, ensure_ascii=False), encoding="utf-8")
        return check_study([path])


def add_interpreter_to_path() -> None:
    """Make `python3` in a job resolve to this interpreter, even if its venv is not activated."""
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def match_any(names: Iterable[str]) -> str:
    """Return a wildcard constraint that matches exactly `names`, or nothing if there are none."""
    return "|".join(map(re.escape, names)) or "(?!)"


def get_step(name: str) -> Step:
    """Return the step called `name`, from whichever module of `pipeline.steps` defines it."""
    if name not in STEPS:
        for module in iter_modules(steps.__path__):
            import_module(f"{steps.__name__}.{module.name}")
    if name not in STEPS:
        raise LookupError(f"No module in {steps.__name__} has a function {name} with @step.")
    return STEPS[name]


def build_step_params(plan: Plan, name: str) -> dict[str, Any]:
    """Return the `params` of the rule that runs the step `name`.

    Snakemake reruns a job when `code`, `settings` or `tool_version` changes. It does not track
    `job`, the runner's input, because that is a function of `input` and `output`. So only `job`
    holds the paths of the user's files, and moving those reruns nothing.
    """
    step = get_step(name)
    module = step.function.__module__
    tool_version = step.tool_version(plan) if step.tool_version else ""
    settings_by_wildcards: dict[tuple[str, ...], EncodedSettings] = {}

    def get_settings(wildcards: Wildcards) -> EncodedSettings:
        key = tuple(wildcards.items())
        if key not in settings_by_wildcards:
            settings = step.settings(plan, wildcards) if step.settings else {}
            settings_by_wildcards[key] = encode_settings(settings)
        return settings_by_wildcards[key]

    def compute_hash(wildcards: Wildcards) -> str:
        roots = step.code_roots(plan, wildcards) if step.code_roots else ()
        decoder_hash = compute_function_hash(decode_arguments.__module__, decode_arguments.__name__)
        return f"{compute_function_hash(module, name, *roots)}-{decoder_hash}"

    def encode_job(wildcards: Wildcards, input: Any, output: Any) -> str:
        settings = get_settings(wildcards)
        job = {
            "settings": json.loads(settings.arguments),
            "inputs": _list_named_paths(input),
            "outputs": _list_named_paths(output),
            "user_files": settings.user_files,
        }
        if step.cached:
            settings_hash = hashlib.sha256(settings.fingerprint.encode()).hexdigest()
            job["cache_keys"] = [name, settings_hash, compute_hash(wildcards), tool_version]
        return json.dumps(job)

    return {
        "step": f"{module.rpartition('.')[2]}.{name}",
        "code": compute_hash,
        "settings": lambda wildcards: get_settings(wildcards).fingerprint,
        "tool_version": lambda wildcards: tool_version,
        "job": encode_job,
    }


def _list_named_paths(files: Any) -> dict[str, list[str]]:
    """Convert a job's `input` or `output` to a list of paths for each name."""
    return {
        name: [str(paths)] if isinstance(paths, str) else list(map(str, paths))
        for name, paths in files.items()
    }


def build_step_resources(plan: Plan, name: str) -> dict[str, Callable[..., int]]:
    """Return the `resources` of the rule that runs the step `name`. They scale with the attempt."""
    resources, config = get_step(name).resources, plan.config
    hundreds_of_scans = len(plan.study.cohort.scans) / 100
    repeat_count = max(config[study]["repeats"] for study in list_enabled_studies(config))
    fold_count = config["evaluation"]["folds"] * repeat_count
    base_mb = resources.memory_mb + resources.memory_mb_per_100_scans * hundreds_of_scans
    minute_rate = resources.minutes_per_100_scans + resources.fitting_minutes * fold_count / 100

    def estimate_memory(wildcards: Wildcards, input: Iterable[str], attempt: int) -> int:
        paths = map(Path, input if resources.input_copy_count else ())
        input_mb = sum(path.stat().st_size for path in paths if path.is_file()) / 1e6
        return attempt * math.ceil(base_mb + resources.input_copy_count * input_mb)

    def estimate_runtime(wildcards: Wildcards, attempt: int) -> int:
        return attempt * math.ceil(resources.minutes + minute_rate * hundreds_of_scans)

    return {"mem_mb": estimate_memory, "runtime": estimate_runtime}


def install_run_hooks(
    adapter: WorkflowAdapter,
    study: Study,
    final_outputs: Sequence[str],
    remove_stale_files: Callable[[PendingRun], None] | None = None,
) -> None:
    """Arrange that a run leaves no stale result, and restarts after a kill without `--unlock`.

    Parameters
    ----------
    adapter
        The workflow that is being parsed.
    study
        Saved as a snapshot for cluster jobs.
    final_outputs
        When the run starts, the outputs of each pending job that writes one of these are removed.
        Otherwise they would look current after a failure.
    remove_stale_files
        Deletes the files of earlier runs that no job will replace.
    """
    if not adapter.is_main_process:
        return
    if adapter.uses_conda:
        link_package()
    cache_directory = _resolve_cache_directory() if adapter.uses_cache else None

    @contextmanager
    def wrap_run(run: PendingRun) -> Iterator[None]:
        jobs = (json.loads(job.params["job"]) for job in run.jobs)
        user_files = {path for job in jobs for path in job["user_files"]}
        signatures = {path: get_file_signature(path) for path in user_files}
        state = RunState(socket.gethostname(), adapter.uses_cluster, cache_directory, signatures)
        with acquire_run_lock() as is_sole_holder:
            if run.uses_lock:
                _release_stale_lock(run.lock_directory, is_sole_holder, state.host)
            with state.publish(), run.acquire_lock():
                if run.uses_lock:
                    remove_temporary_files()
                if cache_directory:
                    _create_cache_directory(Path(cache_directory))
                if state.on_cluster:
                    save_study(study)
                if not adapter.is_touch_run:
                    if remove_stale_files:
                        remove_stale_files(run)
                    for job in run.jobs:
                        if not set(final_outputs).isdisjoint(job.outputs):
                            _remove_paths(map(Path, job.outputs))
                yield

    adapter.install_hooks(_RUNNER_COMMAND, wrap_run)


def _release_stale_lock(lock_directory: Path, is_sole_holder: bool | None, host: str) -> None:
    """Remove Snakemake's lock if the previous run and all its jobs are known to have ended."""
    if is_sole_holder is False:
        raise JobError(
            f"Cannot acquire {RUN_LOCK_PATH.absolute()}: another brainvote run, or one of its "
            "jobs, holds it. Wait for it to exit, or stop it."
        )
    previous = RunState.load()
    if previous and is_sole_holder and previous.host == host and not previous.on_cluster:
        _remove_paths(lock_directory.glob("*"))
    elif previous and any(lock_directory.glob("*")):
        raise JobError(
            f"A run that started on {previous.host} did not exit cleanly. Once it and its cluster "
            "jobs have stopped, run this command once with --unlock, and then again without."
        )


def _resolve_cache_directory() -> str:
    directory = Path(os.environ.get(_CACHE_VARIABLE) or get_cache_home() / "brainvote/outputs")
    # If the variable is unset, Snakemake warns that --cache has no effect.
    os.environ[_CACHE_VARIABLE] = str(directory.expanduser().absolute())
    return os.environ[_CACHE_VARIABLE]


def _create_cache_directory(directory: Path) -> None:
    """Create the cache with access for its owner only, since it holds subjects' images."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(
            f"Cannot create the cache directory {directory}: {error.strerror}. Set "
            f"{_CACHE_VARIABLE} to a writable directory."
        ) from None


def _remove_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        remove_path(path)
