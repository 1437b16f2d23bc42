"""The terminal output of `check`, `run` and `predict` while Snakemake runs."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich import progress
from rich.console import Console

from brainvote.pipeline.snakemake_adapter import CommandLine, FailedJob

_LOG_TAIL_LINE_COUNT = 40


class ConsoleListener:
    """A `RunListener` that prints progress, and the end of each failed job's log.

    Progress is a bar on a terminal, and otherwise one line for each finished job.
    """

    def __init__(self, command_line: CommandLine) -> None:
        self._command_line = command_line
        self._is_interrupted = False
        self._job_names: dict[int, str] = {}
        self._running_rules: dict[int, str] = {}
        self._finished_job_count = self._total_job_count = 0
        self._console = Console(
            stderr=not command_line.is_dry_run, no_color=not command_line.uses_color
        )
        self._progress_bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (self._console.is_interactive and command_line.shows_progress),
        )
        self._progress_task_id = self._progress_bar.add_task("", start=False)

    def handle_planned_jobs(self, counts: Mapping[str, int]) -> None:
        self._total_job_count = counts["total"]
        if self._command_line.is_dry_run:
            self._print_text("\nPending jobs:")
            self._print_text("\n".join(f"{count:>7,}  {rule}" for rule, count in counts.items()))
        elif self._command_line.shows_progress:
            self._progress_bar.start_task(self._progress_task_id)
            self._update_progress_bar()
            self._progress_bar.start()

    def handle_job_start(self, job_id: int, rule: str, wildcards: Mapping[str, str]) -> None:
        assignments = (f"{key}={value}" for key, value in wildcards.items())
        self._job_names[job_id] = " ".join([rule, *assignments])
        self._running_rules[job_id] = rule
        self._update_progress_bar()

    def handle_job_success(self, job_id: int) -> None:
        self._finished_job_count += 1
        self._running_rules.pop(job_id, None)
        self._update_progress_bar()
        if self._command_line.shows_progress and self._progress_bar.disable:
            counts = f"[{self._finished_job_count}/{self._total_job_count}]"
            self._print_text(f"{counts} {self._job_names.get(job_id, '')}")

    def handle_job_failures(
        self, jobs: Sequence[FailedJob], reason: str | None, scheduler_logs: Sequence[str]
    ) -> None:
        for job in jobs:
            self._running_rules.pop(job.job_id, None)
        if self._is_interrupted:
            return
        names = "; ".join(self._job_names.get(job.job_id, job.rule) for job in jobs)
        self._print_text(f"Failed: {names}", "bold red")
        if reason:
            self._print_text(reason)
        job_logs = [path for job in jobs for path in job.log_paths]
        self._print_text("\n".join(_iter_log_tails([*job_logs, *scheduler_logs])))

    def handle_command_failure(self, exit_status: int) -> None:
        if exit_status < 0:
            message = f"A job's command was terminated by signal {-exit_status}."
        else:
            message = f"A job's command returned exit status {exit_status}."
        self.handle_message(message, is_error=True)

    def handle_interrupt(self) -> None:
        self._is_interrupted = True
        self._print_text("Stopping the running jobs.")

    def handle_message(self, message: str, is_error: bool) -> None:
        if not self._is_interrupted and (is_error or not self._command_line.is_quiet):
            self._print_text(message)

    def close(self, is_up_to_date: bool) -> None:
        if self._progress_bar.live.is_started:
            self._progress_bar.stop()
        if self._is_interrupted:
            self._print_text("Stopped. The same command resumes after the finished jobs.")
        elif is_up_to_date:
            self.handle_message("No jobs to run: the results are up to date.", is_error=False)

    def _update_progress_bar(self) -> None:
        rules = ", ".join(list(dict.fromkeys(self._running_rules.values()))[:2])
        self._progress_bar.update(
            self._progress_task_id,
            completed=self._finished_job_count,
            total=self._total_job_count,
            description=rules,
        )

    def _print_text(self, text: str, style: str | None = None) -> None:
        self._console.out(text, style=style, highlight=False)


def _iter_log_tails(log_paths: Iterable[str]) -> Iterator[str]:
    """Yield a heading and the last lines of each log file that exists."""
    for path in map(Path, log_paths):
        if path.is_file():
            with path.open(errors="replace") as file:
                lines = deque(file, _LOG_TAIL_LINE_COUNT)
            yield f"Its log, {path.absolute()}, {'ends:' if lines else 'is empty.'}"
            yield from (f"    {line.rstrip()}" for line in lines)
