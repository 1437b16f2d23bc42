"""Set up .venv beside this file, then run the demo or the tests in it. Needs only Python 3.11+."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / "bin"

# The required extras and the command of each task.
TASKS = {
    "install": ("", ["brainvote", "--version"]),
    "demo": ("", ["brainvote", "run", "."]),
    "test": (
        "test,slurm,cluster",
        ["pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadgroup"],
    ),
    "lint": ("lint", ["sh", "-c", "ruff check && ruff format --check && lint-imports && mypy"]),
    "benchmark": ("benchmark", ["python", "benchmarks/speed.py"]),
}


def install_project(extras: str) -> None:
    """Install the project with `extras`, unless its path and pyproject.toml are unchanged."""
    marker_path = VENV_DIRECTORY / f"installed-{extras or 'base'}"
    expected_marker = bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    if marker_path.is_file() and marker_path.read_bytes() == expected_marker:
        return
    print(f"Installing brainvote into {VENV_DIRECTORY}; this takes a minute or two.", flush=True)
    if not (BIN_DIRECTORY / "pip").exists():
        venv.create(VENV_DIRECTORY, with_pip=True, symlinks=True)
    target = f".[{extras}]" if extras else "."
    pip_command = [
        str(BIN_DIRECTORY / "python"),
        "-m",
        "pip",
        "install",
        "--quiet",
        "--editable",
        target,
    ]
    if subprocess.run(pip_command, check=False).returncode:
        sys.exit("The installation failed; pip's message is above.")
    marker_path.write_bytes(expected_marker)


def main() -> None:
    """Install what the requested task needs, then replace this process with its command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="passed to the task's command")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"brainvote needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    os.chdir(ROOT)
    extras, command = TASKS[options.task]
    install_project(extras)
    os.environ["PATH"] = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    # Every job is a new Python process, which would otherwise recompile the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execvp(command[0], [*command, *options.flags])


if __name__ == "__main__":
    main()
