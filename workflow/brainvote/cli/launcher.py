"""Launch Snakemake on a study directory, with the bundled profiles and the console output."""

import os
from argparse import REMAINDER, ArgumentParser
from collections.abc import Iterator, Sequence
from pathlib import Path

from brainvote.bundle import PROFILE_DIRECTORY, SNAKEFILE
from brainvote.pipeline.snakemake_adapter import (
    LaunchResult,
    has_executor,
    has_user_profile,
    run_snakemake,
)


def add_study_arguments(parser: ArgumentParser, examples: str) -> None:
    """Add the arguments `study` and `flags`. `examples` of flags appear in the help text."""
    parser.add_argument("study", type=Path, help="a directory with a config.yaml")
    flags = parser.add_argument("flags", nargs=REMAINDER, help=f"for Snakemake, such as {examples}")
    flags.required = False


def launch_snakemake(
    parser: ArgumentParser, study_directory: Path, flags: Sequence[str], dry_run: bool = False
) -> LaunchResult:
    """Run the workflow and print its progress.

    Parameters
    ----------
    parser
        Reports usage errors.
    study_directory
        Snakemake's working directory.
    flags
        Passed to Snakemake. They may name another `--snakefile`.
    dry_run
        Only check the study and count its pending jobs.
    """
    from brainvote.cli.console import ConsoleListener  # Imports rich.

    return run_snakemake(_build_flags(parser, study_directory, flags), ConsoleListener, dry_run)


def count_pending_jobs(
    parser: ArgumentParser, study_directory: Path, target: str, flags: Sequence[str]
) -> int:
    """Return the number of jobs that would update `target`, or 0 if planning fails."""
    all_flags = [target, *_build_flags(parser, study_directory, flags)]
    return run_snakemake(all_flags, create_listener=None, count_only=True).job_count


def resolve_profiles(parser: ArgumentParser, flags: Sequence[str]) -> list[str]:
    """Replace the name of each bundled profile in `flags` by its path. The default is `local`."""
    split_flags = list(_split_profile_flags(flags))
    if "--profile" not in split_flags:
        default_profile = os.environ.get("SNAKEMAKE_PROFILE", str(PROFILE_DIRECTORY / "local"))
        split_flags = ["--profile", default_profile, *split_flags]
    return [
        _find_profile(parser, flag) if previous == "--profile" else flag
        for previous, flag in zip(["", *split_flags], split_flags, strict=False)
    ]


def _build_flags(parser: ArgumentParser, study_directory: Path, flags: Sequence[str]) -> list[str]:
    if not study_directory.is_dir():
        parser.error(
            f"{study_directory} is not a directory. Give the directory that contains config.yaml."
        )
    location_flags = [f"--snakefile={SNAKEFILE}", f"--directory={study_directory}"]
    return [*location_flags, *resolve_profiles(parser, flags)]


def _split_profile_flags(flags: Sequence[str]) -> Iterator[str]:
    for flag in flags:
        yield from flag.split("=", 1) if flag.startswith("--profile=") else [flag]


def _find_profile(parser: ArgumentParser, name: str) -> str:
    """Return the path of the bundled profile `name`, unless the user has a profile of that name."""
    if name not in {path.name for path in PROFILE_DIRECTORY.iterdir()} or has_user_profile(name):
        return name
    # A bundled profile is named after its executor.
    if not has_executor(name):
        parser.error(f"the profile {name} needs: pip install snakemake-executor-plugin-{name}")
    return str(PROFILE_DIRECTORY / name)
