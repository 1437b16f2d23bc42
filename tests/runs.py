"""Run the workflow on a small imaging study, and report which jobs it ran."""

import copy
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
import yaml

from brainvote.cli import simulation
from studies import REPOSITORY_ROOT

_JOB_PATTERN = re.compile(
    r"^ *(?:local)?rule (\w+):\n((?: +(?!(?:local)?rule )\S.*\n)*)", re.MULTILINE
)


class Job(NamedTuple):
    rule: str
    wildcards: tuple

    def with_wildcards(self, **wildcards):
        """Return the same job in another branch or for another scan."""
        return Job(self.rule, tuple((key, wildcards.get(key, old)) for key, old in self.wildcards))


def select_jobs(jobs, *rules, **wildcards):
    """Return the jobs that have `wildcards` and belong to `rules`, or to any rule without them."""
    required = set(wildcards.items())
    return {
        job for job in jobs if job.rule in (rules or [job.rule]) and required <= {*job.wildcards}
    }


def parse_jobs(output):
    """Return the jobs in Snakemake's `output` by job ID, except `all`, which does no work."""
    jobs = {}
    for rule, block in _JOB_PATTERN.findall(output):
        match = re.search(r"wildcards: (.*)", block)
        wildcards = tuple(sorted(re.findall(r"(\w+)=([^,]+)", match[1] if match else "")))
        jobs[re.search(r"jobid: (\d+)", block)[1]] = Job(rule, wildcards)
    return {job_id: job for job_id, job in jobs.items() if job.rule != "all"}


def read_tables(directory):
    paths = [*directory.glob("results/tables/*.tsv"), *directory.glob("results/features/*.tsv")]
    assert paths
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def read_cache_hits(directory, *rules):
    """Return whether each job of `rules` was restored from the cache, by the name of its log."""
    logs = [path for rule in rules for path in directory.glob(f"logs/{rule}/*.log")]
    return {f"{log.parent.name}/{log.stem}": "from the cache" in log.read_text() for log in logs}


class Runner:
    """Runs the Snakefile and the package of the checkout `root` on the study in `directory`."""

    def __init__(self, directory, cache_directory, root=REPOSITORY_ROOT):
        self.directory, self.cache_directory, self.root = directory, cache_directory, root

    def inject_statement(self, step, statement):
        """Return environment variables that make Python run `statement` as it starts `step`."""
        site = self.directory / "site"
        site.mkdir(exist_ok=True)
        condition = f"''.join(sys.orig_argv[4:5]).endswith('.{step}')"
        code = f"import os, sys, time\nif {condition}:\n    {statement}\n"
        (site / "sitecustomize.py").write_text(code)
        return {"PYTHONPATH": os.pathsep.join([str(site), str(self.root / "workflow")])}

    def start(self, *flags, prefix=(), environment=(), **options):
        command = [*prefix, sys.executable, "-m", "snakemake", "-s", self.root / "Snakefile"]
        variables = {
            "PYTHONPATH": str(self.root / "workflow"),
            "SNAKEMAKE_OUTPUT_CACHE": str(self.cache_directory),
        }
        return subprocess.Popen(
            [*command, "-d", self.directory, "-c2", "--scheduler=greedy", *flags],
            env=os.environ | variables | dict(environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def read_output(self, *flags, expect_failure=False, **options):
        """Run the workflow and return its combined output."""
        process = self.start(*flags, **options)
        output, _ = process.communicate()
        assert bool(process.returncode) == expect_failure, output
        return output

    def run(self, *flags, **options):
        """Run the workflow and return the set of its jobs."""
        return set(parse_jobs(self.read_output(*flags, **options)).values())


class ImagingStudy(Runner):
    """Six subjects with DTI, a T1 scan and a table. Two more have files but no row in the sheet."""

    def __init__(self, directory, cache_directory):
        super().__init__(directory, cache_directory)
        simulation.write_t1_cohort(directory, 3, 1.4, 0, 4)
        simulation.write_dti_cohort(directory, 4, 1, 0, 4)
        simulation.write_fa_template(directory / "template.nii.gz", 4)
        self.all_subjects = pd.read_csv(directory / "participants.tsv", sep="\t")
        self.sheet = self.all_subjects[:6].copy()
        scores = np.random.default_rng(0).normal(size=(8, 4)).round(3)
        self.table = self.all_subjects[["participant_id"]].join(
            pd.DataFrame(scores, columns=[*"abcd"])
        )
        maps = {name: f"dti/{{participant_id}}_{name}.nii.gz" for name in ("L1", "L2", "L3")}
        self.config = {
            "samples": "participants.tsv",
            "contrasts": [["HC", "AD"]],
            "tbss": {"maps": maps, "template": "template.nii.gz"},
            "vbm": {"t1": "anat/{participant_id}_T1w.nii.gz", "voxel_size": 4},
            "groups": {
                "RD": {"tbss": "RD"},
                "texture": {"texture": "GM"},
                "scores": {"table": "scores.csv"},
            },
            "ensemble": {"models": ["svm", "forest"], "balancing": ["none"]},
            "evaluation": {"folds": 3, "inner_folds": 2, "repeats": 1, "protocols": ["nested"]},
            "models": {"svm": {"C": [1], "degree": [1], "gamma": [1]}, "forest": {"trees": [10]}},
        }
        self.write()

    def write(self):
        self.sheet.to_csv(self.directory / "participants.tsv", sep="\t", index=False)
        self.table.to_csv(self.directory / self.config["groups"]["scores"]["table"], index=False)
        (self.directory / "config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        return self

    def copy_inputs(self, directory):
        """Return a runner for a copy of the study without results. It shares the cache."""
        outputs = shutil.ignore_patterns("results", "logs", ".snakemake", "site")
        shutil.copytree(self.directory, directory, ignore=outputs)
        return Runner(directory, self.cache_directory, self.root)

    def copy_study(self, parent):
        """Return an independent copy in `parent`, with its results, metadata and cache."""
        study = copy.deepcopy(self)
        study.directory = shutil.copytree(self.directory, parent / self.directory.name)
        study.cache_directory = shutil.copytree(self.cache_directory, parent / "cache")
        return study
