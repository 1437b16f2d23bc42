"""Run a command on one thread, and measure its resource usage together with its children's."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Any, NamedTuple

_SNAKEFILE = Path(__file__).parents[1] / "Snakefile"
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


class ResourceUsage(NamedTuple):
    """The total CPU time, and the peak memory of the largest process."""

    cpu_seconds: float
    peak_gb: float


def combine_usages(usages: Iterable[ResourceUsage]) -> ResourceUsage:
    """Return the usage of jobs that run sequentially."""
    cpu_seconds, peaks_gb = zip(*usages, strict=True)
    return ResourceUsage(sum(cpu_seconds), max(peaks_gb))


def measure_command(*command: object, **options: Any) -> ResourceUsage:
    """Run `command` with the `options` of `subprocess.run`. Failure raises ChildProcessError."""
    environment = {**options.pop("env", os.environ), **dict.fromkeys(_THREAD_COUNT_VARIABLES, "1")}
    options.setdefault("stderr", subprocess.PIPE)
    with NamedTemporaryFile("r") as usage_file:
        # A child inherits its parent's peak memory, so a small launcher process starts the command.
        launcher_command = [sys.executable, __file__, usage_file.name, *map(str, command)]
        result = subprocess.run(launcher_command, env=environment, **options)
        if result.returncode:
            raise ChildProcessError((result.stderr or b"").decode(errors="replace")[-3000:])
        return ResourceUsage(*json.load(usage_file))


def measure_step(
    step_name: str, settings: Mapping[str, Any] | None = None, **paths: Any
) -> ResourceUsage:
    """Run the step `MODULE.FUNCTION` in a new process, as its rule does."""
    with TemporaryFile("w+") as job_file:
        json.dump({"settings": {**(settings or {}), **paths}}, job_file, default=str)
        job_file.seek(0)
        command = [sys.executable, "-m", "brainvote.pipeline.runner", step_name]
        return measure_command(*command, stdin=job_file, stdout=subprocess.DEVNULL)


def measure_brainvote(*arguments: object) -> ResourceUsage:
    """Run the `brainvote` command."""
    executable = Path(sys.executable).with_name("brainvote")
    return measure_command(executable, *arguments, stdout=subprocess.DEVNULL)


def measure_snakemake(study_directory: Path, *targets: str) -> ResourceUsage:
    """Run the workflow on one core. The usage includes all its jobs."""
    command = [sys.executable, "-m", "snakemake", *targets, f"--snakefile={_SNAKEFILE}"]
    flags = [f"--directory={study_directory}", "--cores=1", "--quiet=host"]
    return measure_command(*command, *flags, stdout=subprocess.DEVNULL)


def _launch_command(usage_path: str, *command: str) -> None:
    """Run `command`, and write the fields of its `ResourceUsage` to `usage_path` as JSON."""
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(f"{command[0]} failed with exit code {os.waitstatus_to_exitcode(status)}.")
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    Path(usage_path).write_text(json.dumps([usage.ru_utime + usage.ru_stime, peak_gb]))


if __name__ == "__main__":
    _launch_command(*sys.argv[1:])
