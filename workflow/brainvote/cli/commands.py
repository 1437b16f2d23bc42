"""The arguments and the implementation of each `brainvote` command.

Each `execute_*_command` takes the command's parser and its parsed options, and returns the exit
status. Heavy modules are imported inside these functions, so that `--help` is fast.
"""

import shlex
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from brainvote.cli.launcher import add_study_arguments, launch_snakemake


def add_init_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `brainvote init` to `parser`."""
    parser.add_argument("study", type=Path, help="the study directory to write")
    dataset_group = parser.add_mutually_exclusive_group()
    dataset_group.add_argument("dataset", type=Path, nargs="?", help="the same as --from")
    dataset_group.add_argument(
        "--from", dest="source", metavar="DATASET", type=Path, help="the dataset; never modified"
    )
    parser.add_argument(
        "--sheet",
        type=Path,
        help="a table of subjects, such as ADNIMERGE.csv (default: the dataset's participants.tsv)",
    )


def execute_init_command(parser: ArgumentParser, options: Namespace) -> int:
    """Draft a study from a dataset and write its files, without overwriting any."""
    from brainvote.cli.discovery.draft import generate_study_draft
    from brainvote.utils.errors import InputError
    from brainvote.utils.io import write_atomically

    study_directory = options.study.resolve()
    dataset_argument = options.source or options.dataset
    dataset_directory = dataset_argument.resolve() if dataset_argument else None
    if dataset_directory and not dataset_directory.is_dir():
        parser.error(f"{dataset_argument} is not a directory. Specify the dataset's directory.")
    if (dataset_directory and study_directory.is_relative_to(dataset_directory)) or (
        study_directory / "dataset_description.json"
    ).exists():
        parser.error(
            f"{options.study} is inside a dataset, which is never modified. Specify a directory "
            "outside it, as in: brainvote init my-study --from DATASET"
        )
    try:
        contents_by_name, notes = generate_study_draft(
            study_directory, dataset_directory, options.sheet
        )
        if existing_names := [
            name for name in contents_by_name if (study_directory / name).exists()
        ]:
            parser.error(
                f"{options.study} already contains {', '.join(existing_names)}. "
                "Specify another directory."
            )
        for name, text in contents_by_name.items():
            with write_atomically(study_directory / name) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
    except InputError as error:
        parser.error("\n".join(error.messages))
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}.")
    print(
        f"Wrote {', '.join(contents_by_name)} in {options.study}.", *notes.format_lines(), sep="\n"
    )
    print(f"Read config.yaml, then: brainvote check {shlex.quote(str(options.study))}")
    return 0


def add_check_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `brainvote check` to `parser`."""
    add_study_arguments(parser, "--configfile other.yaml")


def execute_check_command(parser: ArgumentParser, options: Namespace) -> int:
    """Validate a study by a dry run, which prints its cohort and its pending jobs."""
    exit_status = launch_snakemake(parser, options.study, options.flags, dry_run=True).exit_status
    if exit_status == 0:
        command = shlex.join(["brainvote", "run", str(options.study), *options.flags])
        print(f"No problems found. Run the study with: {command}")
    return exit_status


def add_run_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `brainvote run` to `parser`."""
    add_study_arguments(parser, "--cores 4 or --profile slurm")


def execute_run_command(parser: ArgumentParser, options: Namespace) -> int:
    """Run a study, and print the report's path if all results are up to date."""
    result = launch_snakemake(parser, options.study, options.flags)
    report_path = options.study.absolute() / "results" / "report.html"
    if result.is_complete and report_path.is_file():
        print(f"Report: {report_path}")
    return result.exit_status


def add_predict_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `brainvote predict` to `parser`."""
    parser.add_argument("study", type=Path, help="a study directory, or its results/model.npz")
    parser.add_argument("sheet", type=Path, help="a sample sheet with a row for each new scan")
    _add_predict_options(parser)
    flags_action = parser.add_argument(
        "flags", nargs=REMAINDER, help="for Snakemake, such as --cores 4 or --profile slurm"
    )
    flags_action.required = False


def _add_predict_options(parser: ArgumentParser) -> ArgumentParser:
    """Add the options that may also follow the positional arguments, and return `parser`."""
    parser.add_argument(
        "--out", type=Path, default=Path("predictions.tsv"), help="by default, predictions.tsv"
    )
    parser.add_argument(
        "--sources", type=Path, help="a YAML file that overrides the paths of the new scans"
    )
    return parser


def execute_predict_command(parser: ArgumentParser, options: Namespace) -> int:
    """Apply a study's final models to new scans, and print any input error without a traceback."""
    # argparse assigns every argument after `sheet` to `flags`, including --out and --sources.
    option_parser = _add_predict_options(
        ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    )
    _, options.flags = option_parser.parse_known_args(options.flags, options)

    from brainvote.cli.prediction import run_prediction
    from brainvote.utils.errors import InputError, JobError

    try:
        return run_prediction(parser, options)
    except InputError as error:
        lines = ["Nothing was predicted:", *(f"  - {message}" for message in error.messages)]
        if "Add the data" in str(error):
            lines.append(
                "Paths are resolved against the sheet's directory, then the study directory. "
                "Use --sources to override them."
            )
        if "`exclude`" in str(error):
            lines.append("To omit a new scan, remove its row: `exclude` applies only to the study.")
        print(*lines, sep="\n", file=sys.stderr)
    except (JobError, OSError) as error:
        print(f"Nothing was predicted: {error}", file=sys.stderr)
    return 1


def add_simulate_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `brainvote simulate` to `parser`."""
    parser.add_argument(
        "kind", choices=("dti", "t1"), type=str.lower, help="diffusion maps, or T1 scans"
    )
    parser.add_argument(
        "study", type=Path, nargs="?", help="a new directory (default: simulated-KIND)"
    )
    parser.add_argument(
        "--people",
        type=_make_range_parser(int, 3, 300),
        default=12,
        help="subjects per class, 3 to 300 (default: 12)",
    )
    parser.add_argument(
        "--effect",
        type=_make_range_parser(float, 0, 3),
        default=1,
        help="effect size, 0 (no effect) to 3 (default: 1)",
    )
    parser.add_argument(
        "--voxel-size",
        type=_make_range_parser(float, 1, 4),
        default=2.5,
        help="1 to 4 mm (default: 2.5)",
    )
    parser.add_argument("--seed", type=_make_range_parser(int, 0, 2**32), default=0)


def execute_simulate_command(parser: ArgumentParser, options: Namespace) -> int:
    """Write a simulated study to a new or empty directory."""
    from brainvote.cli.simulation import write_simulated_study

    study_directory = options.study or Path(f"simulated-{options.kind}")
    if study_directory.is_file() or any(study_directory.glob("*")):
        parser.error(f"{study_directory} is not an empty directory. Specify a new or empty one.")
    write_simulated_study(
        options.kind,
        study_directory,
        options.people,
        options.effect,
        options.seed,
        options.voxel_size,
    )
    print(
        f"Wrote {study_directory}. Run it with: brainvote run {shlex.quote(str(study_directory))}"
    )
    return 0


def _make_range_parser(number_type: type, minimum: float, maximum: float) -> Callable[[str], float]:
    """Return an argparse `type` that accepts a number from `minimum` to `maximum`."""

    def parse_number(text: str) -> float:
        if not minimum <= number_type(text) <= maximum:
            raise ArgumentTypeError(f"expected a number from {minimum} to {maximum}, got {text}")
        return number_type(text)

    # argparse prints this name in "invalid number value".
    parse_number.__name__ = "number"
    return parse_number
