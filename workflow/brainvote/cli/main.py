"""The entry point of the `brainvote` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from brainvote.cli import commands

# Name, help text, argument definitions, and the function that returns the exit status.
COMMANDS = (
    (
        "init",
        "Write a commented study, filled in from a BIDS dataset or a directory of derivatives.",
        commands.add_init_arguments,
        commands.execute_init_command,
    ),
    (
        "check",
        "Check a study, and print its cohort and the jobs to come.",
        commands.add_check_arguments,
        commands.execute_check_command,
    ),
    (
        "run",
        "Check a study, then run it.",
        commands.add_run_arguments,
        commands.execute_run_command,
    ),
    (
        "predict",
        "Apply a study's final models to new subjects, and validate them where labels are given.",
        commands.add_predict_arguments,
        commands.execute_predict_command,
    ),
    (
        "simulate",
        "Write a simulated cohort and its config.",
        commands.add_simulate_arguments,
        commands.execute_simulate_command,
    ),
)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command that `arguments` name (by default, `sys.argv`) and exit with its status."""
    parser = argparse.ArgumentParser(
        prog="brainvote",
        description="Can these scans tell patients from controls? A research tool, not a "
        "diagnostic device.",
    )
    parser.add_argument("--version", action="version", version=version("brainvote"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, help_text, add_arguments, execute_command in COMMANDS:
        subparser = subparsers.add_parser(name, help=help_text, description=help_text)
        add_arguments(subparser)
        subparser.set_defaults(execute=execute_command, parser=subparser)
    options = parser.parse_args(arguments)
    try:
        sys.exit(options.execute(options.parser, options))
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
