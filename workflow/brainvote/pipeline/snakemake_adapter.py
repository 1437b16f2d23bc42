"""The only module that imports Snakemake or uses its undocumented API.

tests/pipeline/test_snakemake_adapter.py fails if a hook has no effect. Run it before widening the
version range of Snakemake in pyproject.toml.

Snakemake is imported lazily, because commands such as `brainvote --help` do not need it.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import Any, Protocol

from brainvote.utils.cache_home import export_cache_home
from brainvote.utils.errors import JobError

_LOGGER_PLUGIN_NAME = "brainvote"
# These options request Snakemake's own log output.
_NATIVE_LOGGING_OPTIONS = ("dryrun", "logger", "verbose", "printshellcmds", "debug_dag")
# With any of these options, a successful run may leave some results out of date.
_PARTIAL_RUN_OPTIONS = (
    *("dryrun", "touch", "immediate_submit", "targets"),
    *("until", "omit_from", "batch", "allowed_rules"),
)
# The modules and functions whose INFO messages only trace Snakemake's routine operation.
_ROUTINE_LOG_SOURCES = {
    ("api", "execute_workflow"),
    ("job_scheduler", "schedule"),
    ("shell", "__new__"),
    ("workflow", "_build_dag"),
    ("workflow", "execute"),
    ("workflow", "log_workflow_runtime"),
    ("Snakefile", "__onsuccess"),
}


@dataclass(frozen=True)
class PendingJob:
    """A job that the run is about to execute."""

    outputs: list[str]
    params: Mapping[str, Any]


@dataclass(frozen=True)
class OutputRecord:
    """The shell command and the logs of the job that wrote an output."""

    command: str
    log_paths: Sequence[str]


@dataclass(frozen=True)
class PendingRun:
    """A run whose jobs are planned, and which has not yet taken Snakemake's lock.

    `uses_lock` is False under `--nolock`. `acquire_lock` takes Snakemake's lock, whose files are
    in `lock_directory`. `planned_outputs` holds the outputs of all jobs that the targets depend on,
    whether pending or up to date. `read_record` and `delete_record` take the path of an output of
    any earlier run.
    """

    jobs: Sequence[PendingJob]
    uses_lock: bool
    lock_directory: Path
    acquire_lock: Callable[[], AbstractContextManager[None]]
    planned_outputs: set[str]
    read_record: Callable[[str], OutputRecord | None]
    delete_record: Callable[[str], object]


class WorkflowAdapter:
    """A typed view of the `workflow` global of a Snakefile."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow

    @property
    def is_main_process(self) -> bool:
        """Whether this process plans the run, rather than executing one job for it."""
        return self._workflow.is_main_process

    @property
    def is_cluster_job(self) -> bool:
        """Whether this process parses the Snakefile again on a cluster node."""
        return self._workflow.remote_exec

    @property
    def is_module(self) -> bool:
        """Whether another workflow imports the Snakefile that is being parsed."""
        return not self._workflow.modifier.is_main_snakefile()

    @property
    def config_files(self) -> Sequence[Path]:
        """The values of `--configfile`."""
        return self._workflow.config_settings.configfiles

    @property
    def config_overrides(self) -> Mapping[str, Any]:
        """The values of `--config`."""
        return self._workflow.config_settings.config

    @property
    def uses_cache(self) -> bool:
        """Whether `--cache` was given."""
        return self._workflow.workflow_settings.cache is not None

    @property
    def uses_conda(self) -> bool:
        """Whether jobs run in conda environments."""
        from snakemake.settings.types import DeploymentMethod

        return DeploymentMethod.CONDA in self._workflow.deployment_settings.deployment_method

    @property
    def uses_cluster(self) -> bool:
        """Whether jobs are submitted to a cluster. Available once the run has started."""
        return not self._workflow.local_exec

    @property
    def is_touch_run(self) -> bool:
        """Whether `--touch` was given. Available once the run has started."""
        return self._workflow.touch

    def has_updated(self, targets: Sequence[str]) -> bool:
        """Return whether the run that just succeeded left all of `targets` up to date."""
        workflow = self._workflow
        return _list_planned_outputs(workflow.dag).issuperset(targets) and not (
            workflow.touch
            or workflow.dag_settings.allowed_rules
            or workflow.remote_execution_settings.immediate_submit
        )

    def install_hooks(
        self, command: str, wrap_run: Callable[[PendingRun], AbstractContextManager[None]]
    ) -> None:
        """Make Snakemake rerun incomplete and unrecorded jobs, and run inside `wrap_run`.

        Snakemake has no hook between planning and locking, and runs no handlers of a module. So
        this replaces its persistence classes, which own the job metadata and the lock.

        Parameters
        ----------
        command
            Prefix of the shell command of brainvote's rules. Other jobs belong to an importing
            workflow; they are neither forced to rerun nor passed to `wrap_run`.
        wrap_run
            Entered in place of Snakemake's lock, except in a dry run. It may remove output files.
            A `JobError` on entry stops the run with its message.
        """
        import snakemake.workflow
        from snakemake.exceptions import WorkflowError
        from snakemake.persistence import PersistenceBase
        from snakemake.persistence.db import DbPersistence
        from snakemake.persistence.file import FilePersistence

        workflow = self._workflow

        def is_step_job(job: Any) -> bool:
            return (job.rule.shellcmd or "").startswith(command)

        class HookedPersistence(PersistenceBase):
            lock: Any

            def __init__(self, **options: Any) -> None:
                super().__init__(**options)
                workflow.dag_settings.force_incomplete = True
                if workflow.executor_plugin and not workflow.dryrun:
                    self._uses_lock = not options["nolock"]
                    self._acquire_lock, self.lock = self.lock, self._run_with_hook

            def has_metadata(self, job: Any) -> bool:
                # Snakemake trusts the outputs of a job without metadata. Metadata is lost with
                # .snakemake/ and when the job fails, so stale results would count as up to date.
                has_metadata = super().has_metadata(job)
                if not has_metadata and is_step_job(job):
                    reason = self.dag.reason(job)
                    missing_paths = (path for path in job.output if not Path(path).exists())
                    reason.missing_output.update(missing_paths)
                    reason.forced = not reason.missing_output
                return has_metadata

            def _read_output_record(self, path: str) -> OutputRecord | None:
                record = self._read_record(path)
                return OutputRecord(record.shellcmd or "", record.log or []) if record else None

            @contextmanager
            def _run_with_hook(self) -> Iterator[None]:
                jobs = [
                    PendingJob(list(map(str, job.output)), dict(job.params.items()))
                    for job in filter(is_step_job, self.dag.needrun_jobs())
                ]
                lock_directory = Path(self.path, "locks")
                run = PendingRun(
                    jobs,
                    self._uses_lock,
                    lock_directory,
                    self._acquire_lock,
                    _list_planned_outputs(self.dag),
                    self._read_output_record,
                    self._delete_record,
                )
                try:
                    with wrap_run(run):
                        # The cached existence of removed outputs is out of date.
                        if not workflow.touch:
                            workflow.iocache.clear()
                        yield
                except JobError as error:
                    raise WorkflowError(str(error)) from None

        for base in (FilePersistence, DbPersistence):
            hooked_class = type(base.__name__, (HookedPersistence, base), {})
            setattr(snakemake.workflow, base.__name__, hooked_class)


def _list_planned_outputs(dag: Any) -> set[str]:
    """Return the outputs of every job in Snakemake's `dag`."""
    return {str(path) for job in dag.jobs for path in job.output}


@dataclass(frozen=True)
class CommandLine:
    """What brainvote needs to know of Snakemake's parsed flags, with the profile applied.

    `overrides_workflow` is set by `--config`, `--configfile`, `--directory` and `--snakefile`.
    """

    is_dry_run: bool
    is_quiet: bool
    shows_progress: bool
    uses_color: bool
    overrides_workflow: bool


@dataclass(frozen=True)
class FailedJob:
    """A job that failed, and its log files."""

    job_id: int
    rule: str
    log_paths: Sequence[str]


class RunListener(Protocol):
    """Receives the events of a run in order, on one background thread."""

    def handle_planned_jobs(self, counts: Mapping[str, int]) -> None:
        """Receive the number of pending jobs of each rule, and their sum under "total"."""

    def handle_job_start(self, job_id: int, rule: str, wildcards: Mapping[str, str]) -> None:
        """Receive a job that starts."""

    def handle_job_success(self, job_id: int) -> None:
        """Receive a job that finished."""

    def handle_job_failures(
        self, jobs: Sequence[FailedJob], reason: str | None, scheduler_logs: Sequence[str]
    ) -> None:
        """Receive a failed job, or the jobs of a failed group."""

    def handle_command_failure(self, exit_status: int) -> None:
        """Receive the exit status of a local job's command; a signal's number is negated."""

    def handle_interrupt(self) -> None:
        """Learn that the user interrupted the run, and that its jobs are being stopped."""

    def handle_message(self, message: str, is_error: bool) -> None:
        """Receive any other message, except those that trace routine operation."""

    def close(self, is_up_to_date: bool) -> None:
        """Learn that the run has ended. `is_up_to_date` means that it had no job to run."""


@dataclass(frozen=True)
class LaunchResult:
    """The result of a Snakemake invocation.

    Attributes
    ----------
    exit_status
        0 on success, and otherwise 1.
    is_complete
        Whether every result of the workflow is now up to date.
    job_count
        The number of jobs that were run, or that a dry run would run.
    """

    exit_status: int
    is_complete: bool = False
    job_count: int = 0


def parse_command_line(flags: Sequence[str]) -> CommandLine:
    """Parse Snakemake's flags. Exit with its usage message if they are invalid."""
    from snakemake.cli import parse_args

    return _summarize_options(parse_args(list(flags))[1])


def has_user_profile(name: str) -> bool:
    """Return whether Snakemake finds a profile called `name` on its own search path."""
    from snakemake.cli import get_profile_dir

    return bool(get_profile_dir(name))


def has_executor(name: str) -> bool:
    """Return whether the executor plugin `name` is installed."""
    from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

    return ExecutorPluginRegistry().is_installed(name)


def run_snakemake(
    flags: Sequence[str],
    create_listener: Callable[[CommandLine], RunListener] | None,
    count_only: bool = False,
) -> LaunchResult:
    """Run Snakemake in this process. Its log file is written as usual.

    Parameters
    ----------
    flags
        Snakemake's command line, without the program name.
    create_listener
        Creates the listener that replaces Snakemake's terminal output, unless `flags` request that
        output, as `--verbose` does. With None, the output is discarded.
    count_only
        Make it a dry run that stops once it has counted the jobs.
    """
    from snakemake.cli import args_to_api, parse_args
    from snakemake.exceptions import print_exception
    from snakemake.logging import logger
    from snakemake.settings.enums import Quietness

    # Snakemake cannot start without a writable cache directory.
    export_cache_home()
    # On a full disk, each log message would otherwise be followed by a traceback.
    logging.raiseExceptions = False
    _register_logger_plugin()
    log_filter, succeeded = _EventFilter(), False
    logger.addFilter(log_filter)
    try:
        parser, options = parse_args(list(flags))
        if count_only:
            options.dryrun, options.quiet = True, {Quietness.RULES, Quietness.PROGRESS}
        if count_only or not any(getattr(options, name) for name in _NATIVE_LOGGING_OPTIONS):
            options.logger = [_LOGGER_PLUGIN_NAME]
            if create_listener:
                log_filter.listener = create_listener(_summarize_options(options))
        is_partial = any(getattr(options, name) for name in _PARTIAL_RUN_OPTIONS)
        succeeded = args_to_api(options, parser)
    except Exception as error:
        print_exception(error)
    finally:
        logger.removeFilter(log_filter)
        # --dag, --report, --unlock and similar flags succeed without starting the workflow.
        has_run = succeeded and log_filter.has_started
        if log_filter.listener:
            log_filter.listener.close(is_up_to_date=has_run and not log_filter.job_count)
    return LaunchResult(0 if succeeded else 1, has_run and not is_partial, log_filter.job_count)


def _summarize_options(options: Any) -> CommandLine:
    from snakemake.settings.enums import Quietness

    quiet = options.quiet or ()
    is_quiet = Quietness.ALL in quiet
    return CommandLine(
        is_dry_run=options.dryrun,
        is_quiet=is_quiet,
        shows_progress=not (is_quiet or Quietness.PROGRESS in quiet),
        uses_color=not options.nocolor,
        overrides_workflow=bool(
            options.config or options.configfile or options.directory or options.snakefile
        ),
    )


class _EventFilter(logging.Filter):
    """Translates each log record into a call of `listener`, which the logger plugin then makes.

    A filter runs in the thread that logs, so it can see the exception that is being handled.
    Records are identified by their event, origin and exception, and never by their text.
    """

    listener: RunListener | None = None
    has_started = False
    job_count = 0

    def filter(self, record: logging.LogRecord) -> bool:
        from snakemake_interface_logger_plugins.common import LogEvent

        fields = vars(record)
        self.has_started |= fields.get("event") == LogEvent.WORKFLOW_STARTED
        if fields.get("event") == LogEvent.RUN_INFO and "stats" in fields:
            self.job_count = fields["stats"]["total"]
        if self.listener:
            fields["notify_listener"] = _translate_record(record, self.listener)
        return True


def _translate_record(
    record: logging.LogRecord, listener: RunListener
) -> Callable[[], None] | None:
    """Return the call that reports `record` to `listener`, or None to drop the record."""
    from snakemake_interface_logger_plugins.common import LogEvent

    fields, exception = vars(record), sys.exception()
    source = (record.module, record.funcName)
    match fields.get("event"):
        case LogEvent.RUN_INFO if "stats" in fields:
            return partial(listener.handle_planned_jobs, fields["stats"])
        case LogEvent.JOB_INFO:
            job_id, rule = fields["jobid"], fields["rule_name"]
            return partial(listener.handle_job_start, job_id, rule, fields["wildcards"])
        case LogEvent.JOB_FINISHED:
            return partial(listener.handle_job_success, fields["job_id"])
        case LogEvent.JOB_ERROR:
            jobs = [_to_failed_job(fields)]
            return partial(listener.handle_job_failures, jobs, fields["rule_msg"], [])
        case LogEvent.GROUP_ERROR:
            jobs = list(map(_to_failed_job, fields["job_error_info"]))
            message, logs = record.getMessage(), fields["aux_logs"]
            return partial(listener.handle_job_failures, jobs, message, logs)
        # The message would quote the job's whole command, including its settings.
        case LogEvent.ERROR if exception and isinstance(exception.__context__, CalledProcessError):
            return partial(listener.handle_command_failure, exception.__context__.returncode)
        case None if source == ("job_scheduler", "schedule") and isinstance(
            exception, KeyboardInterrupt | SystemExit
        ):
            return listener.handle_interrupt
        case None if source in _ROUTINE_LOG_SOURCES and record.levelno <= logging.INFO:
            return None
        case None | LogEvent.ERROR:
            is_error = record.levelno >= logging.ERROR
            return partial(listener.handle_message, record.getMessage(), is_error)
    return None


def _to_failed_job(fields: Mapping[str, Any]) -> FailedJob:
    return FailedJob(fields["jobid"], fields["rule_name"], fields["log"])


@cache
def _register_logger_plugin() -> None:
    """Register the plugin directly, because Snakemake discovers only top-level packages."""
    from snakemake_interface_logger_plugins.base import LogHandlerBase
    from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

    class ListenerHandler(LogHandlerBase):
        writes_to_stream = has_filter = has_formatter = True
        writes_to_file = needs_rulegraph = False

        def emit(self, record: logging.LogRecord) -> None:
            if notify_listener := vars(record).get("notify_listener"):
                notify_listener()

    registry = LoggerPluginRegistry()
    plugin = SimpleNamespace(LogHandler=ListenerHandler)
    registry.register_plugin(registry.module_prefix + _LOGGER_PLUGIN_NAME, plugin)
