"""An end-to-end run in which every user-supplied name contains special characters."""

import html
import shutil

import pandas as pd
import pytest

from brains import add_diffusion
from studies import read_result_table, run_snakemake

pytestmark = pytest.mark.slow

IDS = ["..", "../up", ".hidden", "-1", "a b", "a%20b", "it's", '"q"', "$(touch x)", "{scan}", "a,b"]
IDS += ["<script>p</script>", "~", "*", "a@b", "a\\b", "é" * 199 + "1", "é" * 199 + "2"]
VISIT = "m/12 {x} `touch x`"
CLASSES = ["../" + "é" * 37, "<script>$\\q$ {z}'\",$(touch x)"]
SITES = ['<script>s</script> "A"', "../$(touch x) {b}, $\\q$"]
CONFOUND, LEVELS = "<script>c</script> {a}", ["<script>l</script>", "it's, $(touch x)"]


def test_names_are_escaped_in_paths_commands_tables_and_report(study):
    add_diffusion(study)
    ids = [*IDS, *study.subject_ids[len(IDS) :]]
    directory = study.directory / "dti {x} 'y' $(touch x)"
    shutil.move("dti", directory)
    # One site has no patient, which disables the leave-site-out protocol and shortens the run.
    sites = [SITES[0]] * 5 + [SITES[1]] * 19
    study.sheet = study.sheet.assign(participant_id=ids, visit=VISIT, site=sites)
    study.sheet["file"] = [f"{directory.name}/{name}" for name in study.subject_ids]
    study.sheet["diagnosis"] = [CLASSES[0]] * 14 + [CLASSES[1]] * 10
    study.sheet[CONFOUND] = [LEVELS[index // 2 % 2] for index in range(24)]
    study.table["participant_id"] = ids
    study.config |= {
        "columns": {"visit": "visit", "site": "site"},
        "contrasts": [CLASSES],
        "confounds": [CONFOUND],
        "tbss": {"maps": {"FA": "{file}_FA.nii.gz"}, "aligned": True},
        "groups": {"F A..": {"tbss": "FA"}, "é -+.": {"table": "fa.csv"}},
        "ensemble": {"models": ["svm"], "balancing": ["none"]},
    }
    study.config["evaluation"] |= {"protocols": ["nested"], "repeats": 1}
    original_paths = set(study.write().directory.iterdir())
    run_snakemake(study.directory)

    created_names = {path.name for path in set(study.directory.iterdir()) - original_paths}
    assert created_names == {".snakemake", "logs", "results"}
    predictions = read_result_table(study.directory, "predictions")
    assert set(predictions["id"]) == set(ids)
    assert (set(predictions["visit"]), set(predictions["label"])) == ({VISIT}, set(CLASSES))
    assert set(pd.read_csv("results/tbss/scans.tsv", sep="\t")["id"]) == set(ids)
    assert {*SITES, *LEVELS} <= set(read_result_table(study.directory, "demographics")["level"])
    assert CONFOUND in set(read_result_table(study.directory, "confounds")["variable"])
    for path in (study.directory / "results").rglob("*.html"):
        assert "<script" not in path.read_text()
    page = html.unescape((study.directory / "results/report.html").read_text())
    assert all(name in page for name in CLASSES)
