"""Run one job: `python -m brainvote.pipeline.runner MODULE.STEP < job.json`.

The job is described on standard input, which has no length limit. All keys are optional:

settings
    The step's arguments that are not the rule's files.
inputs, outputs
    The paths of each named input and output.
user_files
    The user's files that the step reads. They must not change during the run.
cache_keys
    For a cached step, everything but the inputs' contents that determines the outputs.

This module also holds the state that a run shares with its jobs: `RunState`, the run lock and the
temporary directories.
"""

import atexit
import fcntl
import gc
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from brainvote.pipeline.step import decode_arguments
from brainvote.utils.errors import InputError, JobError, format_list
from brainvote.utils.io import STATE_DIRECTORY, get_file_signature, write_atomically

STEP_PACKAGE = "brainvote.pipeline.steps"
RUN_LOCK_PATH = STATE_DIRECTORY / "run.lock"
_RUN_STATE_PATH = STATE_DIRECTORY / "run.json"
_TEMPORARY_LINK_DIRECTORY = STATE_DIRECTORY / "scratch"
_TEMPORARY_DIRECTORY_PREFIX = "brainvote-job-"
# CPython's defaults, except that full collections are ten times as rare.
_GC_THRESHOLDS = (700, 10, 100)


@dataclass(frozen=True)
class RunState:
    """What jobs need to know of the current run. Its file remains if the run is killed.

    `file_signatures` holds the `get_file_signature` of each user file that a job will read.
    """

    host: str
    on_cluster: bool
    cache_directory: str | None
    file_signatures: dict[str, str]

    @classmethod
    def load(cls) -> Self | None:
        """Return the state of the current or killed run, or None if there is none."""
        with suppress(FileNotFoundError):
            # By position, so that the file of a killed run loads whatever its keys are called.
            return cls(*json.loads(_RUN_STATE_PATH.read_bytes()).values())
        return None

    @contextmanager
    def publish(self) -> Iterator[None]:
        """Keep this state on disk for the duration of the block."""
        with write_atomically(_RUN_STATE_PATH) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self)))
        try:
            yield
        finally:
            _RUN_STATE_PATH.unlink(missing_ok=True)

    def require_unchanged_files(self, paths: Iterable[str]) -> None:
        """Raise `JobError` if any of `paths` has changed since the run started.

        A result is recorded under the digests from the input check, so they must still be valid.
        """
        changed_paths = [
            path
            for path in sorted(self.file_signatures.keys() & paths)
            if get_file_signature(path) != self.file_signatures[path]
        ]
        if changed_paths:
            raise JobError(
                f"{format_list(changed_paths)} changed during the run. Start the run again."
            )


@contextmanager
def acquire_run_lock() -> Iterator[bool | None]:
    """Hold a shared lock that the operating system releases when this process ends.

    Yields True if no other run or job held the lock, False if one did, and None if the file system
    does not support locks.
    """
    STATE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with RUN_LOCK_PATH.open("a+") as file:
        is_sole_holder = None
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_sole_holder = True
            except BlockingIOError:
                is_sole_holder = False
            fcntl.flock(file, fcntl.LOCK_SH)
        yield is_sole_holder


@contextmanager
def create_temporary_directory() -> Iterator[None]:
    """Redirect `tempfile` to a directory that `remove_temporary_files` can find after a kill."""
    _TEMPORARY_LINK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY_DIRECTORY_PREFIX) as directory:
        link = _TEMPORARY_LINK_DIRECTORY / Path(directory).name
        link.symlink_to(directory)
        tempfile.tempdir = directory
        try:
            yield
        finally:
            link.unlink(missing_ok=True)


def remove_temporary_files() -> None:
    """Remove the temporary files of killed jobs. No other run or job may be active."""
    for link in _TEMPORARY_LINK_DIRECTORY.glob("*"):
        if link.is_symlink() and link.readlink().name.startswith(_TEMPORARY_DIRECTORY_PREFIX):
            shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()
    for path in Path("results").rglob(".partial-*"):
        if path.is_file():
            path.unlink()


def run_job(function: Callable[..., None], job: Mapping[str, Any]) -> None:
    """Call the step `function` with `job`'s arguments, or restore its outputs from the cache."""
    files = job.get("inputs", {}) | job.get("outputs", {})
    arguments = decode_arguments(function, job.get("settings", {}), files)
    state = RunState.load()
    if state is None:
        function(**arguments)
        return
    # Slurm sends SIGTERM at the time limit. Exiting normally removes the temporary files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped by the signal SIGTERM."))
    with acquire_run_lock(), create_temporary_directory():
        entry = None
        if state.cache_directory and "cache_keys" in job:
            from brainvote.pipeline.cache import CacheEntry
            from brainvote.utils.hashing import compute_function_hash

            # Hashed again here, because a conda environment has its own library versions.
            code_hash = compute_function_hash(function.__module__, function.__name__)
            inputs, outputs = (
                [Path(path) for paths in job[key].values() for path in paths]
                for key in ("inputs", "outputs")
            )
            keys = [code_hash, *job["cache_keys"]]
            entry = CacheEntry.from_job(Path(state.cache_directory), keys, inputs, outputs)
            if entry.fetch():
                return
        state.require_unchanged_files(job.get("user_files", ()))
        function(**arguments)
        state.require_unchanged_files(job.get("user_files", ()))
        if entry:
            entry.store()


def main() -> None:
    """Run the step named on the command line. Expected errors exit without a traceback."""
    # Full collections during imports traverse every library's objects and free nothing.
    gc.set_threshold(*_GC_THRESHOLDS)
    module, name = sys.argv[1].split(".")
    try:
        run_job(getattr(import_module(f"{STEP_PACKAGE}.{module}"), name), json.load(sys.stdin))
    except JobError as error:
        sys.exit(str(error))
    except InputError as error:
        sys.exit("\n".join(error.messages))
    _exit_without_teardown()


def _exit_without_teardown() -> None:
    """Run the exit handlers and exit, without the slow finalization of every imported module."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
