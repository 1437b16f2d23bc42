"""End-to-end runs on the temporary Slurm cluster of local-slurm.sh. Run with `-m slurm`."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import pytest

from brainvote.bundle import PROFILE_DIRECTORY
from runs import ImagingStudy, Runner, read_cache_hits, read_tables
from studies import REPOSITORY_ROOT

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]

SCRIPT = REPOSITORY_ROOT / "tests/local-slurm.sh"
# This cluster has no accounting database, and can be polled every second.
SLURM = (
    f"--profile={PROFILE_DIRECTORY / 'slurm'}",
    "--slurm-status-command=squeue",
    "--slurm-init-seconds-before-status-checks=1",
    "--seconds-between-status-checks=1",
)
FEATURES = "results/work/features/FA.npz"


@pytest.fixture(scope="module")
def cluster_prefix():
    """The prefix that runs a command in the cluster's network namespace."""
    if os.geteuid() != 0:
        pytest.skip("the cluster's private network needs root")
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip"))):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    if not all(find_spec(f"snakemake_executor_plugin_{n}") for n in ("slurm", "cluster_generic")):
        pytest.skip("needs brainvote's extras slurm and cluster")
    # munged rejects a directory under pytest's, whose mode is 700.
    with TemporaryDirectory() as state:
        subprocess.run([SCRIPT, "start", state], check=True)
        yield [SCRIPT, "run", state]
        subprocess.run([SCRIPT, "stop", state], check=True)


def test_imaging_study_gives_the_local_tables_and_fills_the_cache(cluster_prefix, tmp_path):
    study = ImagingStudy(tmp_path / "local", tmp_path / "cache")
    first, second = (study.copy_inputs(tmp_path / name) for name in ("first", "second"))
    output = first.read_output(*SLURM, "--cache", prefix=cluster_prefix)
    assert 0 < output.count("has been submitted") <= output.count("Finished jobid") - 12
    study.run()
    assert read_tables(first.directory) == read_tables(study.directory)

    targets = ["results/work/tbss/scans/sub-002_FA.nii.gz", "results/vbm/maps/sub-003_GM.nii.gz"]
    second.read_output(*targets, *SLURM, "--cache", prefix=cluster_prefix)
    hits = read_cache_hits(second.directory, "register_scan", "normalize_scan")
    assert hits == {"register_scan/sub-002": True, "normalize_scan/sub-003": True}
    for path in targets:
        assert (second.directory / path).read_bytes() == (study.directory / path).read_bytes()


def test_failed_job_is_retried_with_more_memory_and_its_log_is_shown(
    cluster_prefix, study, tmp_path
):
    """The first attempt also corrupts the config, which must not affect any job."""
    print_error = "print('Injected ' + 'failure', file=sys.stderr, flush=True)"
    corrupt_config = "open('config.yaml', 'w').write('[')"
    runner = Runner(study.directory, tmp_path)
    environment = runner.inject_statement(
        "read_features", f"{print_error}; {corrupt_config}; os._exit(1)"
    )
    output = runner.read_output(
        FEATURES,
        *SLURM,
        "--retries=1",
        prefix=cluster_prefix,
        environment=environment,
        expect_failure=True,
    )
    assert "logs/read_features/FA.log" in output
    assert "Injected failure" in (study.directory / "logs/read_features/FA.log").read_text()
    assert "Injected failure" in output
    assert "not valid YAML" not in output
    first, second = sorted(set(map(int, re.findall(r"\bmem_mb=(\d+)", output))))
    assert second == 2 * first


def test_timed_out_job_is_shown_with_its_log(cluster_prefix, study, tmp_path):
    statement = "print('Still ' + 'running', file=sys.stderr, flush=True); time.sleep(600)"
    runner = Runner(study.directory, tmp_path)
    output = runner.read_output(
        *(FEATURES, *SLURM, "--retries=0", "--set-resources", "read_features:runtime=1"),
        prefix=cluster_prefix,
        environment=runner.inject_statement("read_features", statement),
        expect_failure=True,
    )
    assert "DUE TO TIME LIMIT" in output
    assert "Still running" in output
    assert not (study.directory / FEATURES).exists()


def test_generic_profile_submits_with_the_documented_command(cluster_prefix, study, tmp_path):
    submit_command = (
        "sbatch --parsable -c {threads} --mem {resources.mem_mb} -t {resources.runtime}"
    )
    output = Runner(study.directory, tmp_path).read_output(
        *("results/features", f"--profile={PROFILE_DIRECTORY / 'cluster-generic'}"),
        *(f"--cluster-generic-submit-cmd={submit_command}", "--seconds-between-status-checks=1"),
        prefix=cluster_prefix,
    )
    assert output.count("with external jobid") == 2
    assert len((study.directory / "results/features/FA.tsv").read_text().splitlines()) == 1 + 24
