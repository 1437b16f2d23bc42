"""The inputs and results of a benchmark, and the timing of in-process calls."""

import time
import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from processes import ResourceUsage

TABLE_HEADER = "| step | through | size | peer | our CPU s | peer's CPU s | ratio | our peak GB |"
_MAX_CALL_COUNT = 7
_TIME_BUDGET_SECONDS = 2
# A call that takes longer than this is not repeated.
_MAX_REPEATED_CALL_SECONDS = 20

# By name, functions that run a baseline and return its CPU seconds.
Baselines = Mapping[str, Callable[[], float]]
ItemT = TypeVar("ItemT")


class MissingOptionError(Exception):
    """The command line does not give the path of a required program or file."""


@dataclass(frozen=True, eq=False)
class BenchmarkContext:
    """The settings of one pass over the benchmarks.

    Attributes
    ----------
    scale
        Multiplies the papers' scan counts.
    paths
        The command's path options, by name.
    """

    scale: int
    seed: int
    temporary_directory: Path
    paths: Mapping[str, Path | None]

    def get_path(self, option_name: str) -> Path:
        """Return the absolute path of an option, or raise `MissingOptionError`."""
        path = self.paths[option_name]
        if not path:
            raise MissingOptionError(f"requires --{option_name}")
        return path.absolute()

    def create_directory(self, name: str) -> Path:
        """Create and return a subdirectory of `temporary_directory`."""
        directory = self.temporary_directory / name
        directory.mkdir()
        return directory

    def make_rng(self) -> np.random.Generator:
        """Return a new generator, seeded by `seed` and `scale`."""
        return np.random.default_rng([self.seed, self.scale])


@dataclass(frozen=True)
class Comparison:
    """One row of the table: brainvote's resource usage, and the baselines still to be timed."""

    step_name: str
    interface: str
    size_label: str
    usage: ResourceUsage
    baselines: Baselines = field(default_factory=dict)

    def measure_and_format_row(self) -> str:
        """Run each available baseline, and return the row as Markdown."""
        names, durations = [], []
        for name, time_baseline in self.baselines.items():
            try:
                durations.append(time_baseline())
                names.append(name)
            except (MissingOptionError, ImportError) as error:
                names.append(f"({name} skipped: {error})")
        cells = [
            *(self.step_name, self.interface, self.size_label, "; ".join(names)),
            _format_number(self.usage.cpu_seconds),
            "; ".join(map(_format_number, durations)),
            "; ".join(
                f"{_format_number(seconds / self.usage.cpu_seconds)}×" for seconds in durations
            ),
            f"{self.usage.peak_gb:.2f}",
        ]
        return f"| {' | '.join(cell or '–' for cell in cells)} |"


def time_call(function: Callable[[], object]) -> float:
    """Return the CPU seconds of one call."""
    start = time.process_time()
    function()
    return time.process_time() - start


def time_fastest_call(function: Callable[[], object]) -> float:
    """Return the minimum CPU seconds of as many calls as the time budget allows."""
    durations: list[float] = []
    while len(durations) < _MAX_CALL_COUNT and sum(durations) < _TIME_BUDGET_SECONDS:
        durations.append(time_call(function))
    return min(durations)


def measure_function(function: Callable[[], object]) -> ResourceUsage:
    """Return a call's CPU time and peak allocation. A short first call counts as the warm-up."""
    tracemalloc.start()
    seconds = time_call(function)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if seconds <= _MAX_REPEATED_CALL_SECONDS:
        seconds = time_fastest_call(function)
    return ResourceUsage(seconds, peak_bytes / 1e9)


def sample_evenly(items: Sequence[ItemT], count: int) -> list[ItemT]:
    """Return the middle item of each of `count` equal parts of `items`."""
    count = min(count, len(items))
    return [items[int((index + 0.5) * len(items) / count)] for index in range(count)]


def _format_number(value: float) -> str:
    """Format as an integer from 10 upwards, and with two significant digits below."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"
