"""Tests of `brainvote check` and `brainvote run`, through the installed command."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

import pytest

from brainvote.bundle import PROFILE_DIRECTORY
from brainvote.cli.launcher import resolve_profiles
from studies import SMALL_GRIDS, run_snakemake

BRAINVOTE = Path(sys.executable).with_name("brainvote")


def run_brainvote(*arguments, expected_status=0):
    process = subprocess.run([BRAINVOTE, *arguments], capture_output=True, text=True, check=False)
    assert process.returncode == expected_status, process.stderr
    return process


@pytest.fixture
def small_study(study):
    study.config |= {"ensemble": {"models": ["svm"], "balancing": ["none"]}, "models": SMALL_GRIDS}
    study.config["evaluation"]["protocols"] = ["nested"]
    return study.write()


def test_main_imports_no_heavy_library():
    script = "import sys, brainvote.cli.main; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "snakemake", "rich"}.isdisjoint(module_names)


def test_check_prints_cohort_and_jobs_without_running_them(small_study):
    output = run_brainvote("check", ".", "--config", "ensemble={models: [svm, mlp]}").stdout
    assert output.count("Class AD: 10 scans of 10 participants") == 1
    assert re.search(r"^ +2  cross_validate$", output, re.MULTILINE)
    assert not Path("results").exists()


def test_check_fails_on_invalid_config(small_study):
    small_study.config["contrasts"] = [["HC", "MCI"]]
    small_study.write()
    process = run_brainvote("check", ".", expected_status=1)
    assert "names the class 'MCI'" in process.stderr
    assert "Traceback" not in process.stderr
    assert "No problems" not in process.stdout


def test_run_prints_failed_job_log_and_no_report_path(small_study, monkeypatch):
    # Only job processes are started with -P, which sets safe_path.
    Path("sitecustomize.py").write_text(
        "import os, sys\nif sys.flags.safe_path: os.write(2, b'[disk] full\\n'); os._exit(3)"
    )
    monkeypatch.setenv("PYTHONPATH", str(small_study.directory), prepend=os.pathsep)
    Path("results").mkdir()
    Path("results/report.html").touch()
    Path("results/provenance.json").touch()
    process = run_brainvote("run", ".", "--cores", "1", expected_status=1)
    assert re.search(r"Failed: \w+.*\nIts log, .*\n +\[disk\] full\n", process.stderr)
    assert "exit status 3" in process.stderr
    assert "Report" not in process.stdout
    (record,) = Path("results/provenance").iterdir()
    assert json.loads(record.read_text())["status"] == "failed"
    assert not Path("results/provenance.json").exists()


def test_resolve_profiles_prefers_user_profile_to_bundled_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SNAKEMAKE_PROFILE", raising=False)
    parser, bundled_flags = ArgumentParser(), ["--profile", str(PROFILE_DIRECTORY / "local")]
    assert resolve_profiles(parser, ["-n"]) == [*bundled_flags, "-n"]
    assert resolve_profiles(parser, ["--profile=local", "local"]) == [*bundled_flags, "local"]
    assert resolve_profiles(parser, ["--profile", "none"]) == ["--profile", "none"]
    monkeypatch.setenv("SNAKEMAKE_PROFILE", "mine")
    assert resolve_profiles(parser, []) == ["--profile", "mine"]
    Path("local").mkdir()
    Path("local/config.yaml").touch()
    assert resolve_profiles(parser, ["--profile", "local"]) == ["--profile", "local"]


def read_terminal(controller_fd, stop_pattern=None):
    text = b""
    # Reading fails once the program has closed the terminal.
    with suppress(OSError):
        while not (stop_pattern and re.search(stop_pattern, text)) and (
            chunk := os.read(controller_fd, 4096)
        ):
            text += chunk
    return text.decode(errors="replace")


@pytest.mark.slow
def test_run_stops_on_sigint_and_resumes(small_study):
    controller_fd, terminal_fd = pty.openpty()
    interrupted_process = subprocess.Popen(
        [BRAINVOTE, "run", ".", "--cores", "1"],
        stdout=terminal_fd,
        stderr=terminal_fd,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal_fd)
    output = read_terminal(controller_fd, stop_pattern=rb" [2-6]/\d+")
    os.killpg(interrupted_process.pid, signal.SIGINT)
    output += read_terminal(controller_fd)
    os.close(controller_fd)
    assert interrupted_process.wait() == 1
    assert "━" in output
    assert "The same command resumes" in output
    assert not re.search("Traceback|Failed|Report", output)

    process = run_brainvote("run", ".")
    counts = re.findall(r"^\[(\d+)/(\d+)\] \w+", process.stderr, re.MULTILINE)
    assert counts == [(str(index + 1), str(len(counts))) for index in range(len(counts))]
    assert 0 < len(counts) <= int(re.search(r" 0/(\d+)", output)[1]) - 2
    assert (
        process.stdout.splitlines()[-1]
        == f"Report: {small_study.directory / 'results/report.html'}"
    )

    record = json.loads(Path("results/provenance.json").read_text())
    assert record["command"].endswith("brainvote run .")
    assert set(record["inputs"]) == {"participants.tsv", "fa.csv"}

    graph = run_brainvote("run", ".", "--dag").stdout.strip()
    assert graph.startswith("digraph")
    assert graph.endswith("}")


@pytest.mark.slow
def test_snakemake_records_run_of_selected_targets_as_partial(small_study):
    run_snakemake(small_study.directory, "results/work/features/FA.npz")
    (record,) = Path("results/provenance").iterdir()
    assert json.loads(record.read_text())["status"] == "partial"
    assert not Path("results/provenance.json").exists()
