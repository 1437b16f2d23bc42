import pandas as pd
import pytest
import yaml

from studies import REPOSITORY_ROOT, read_result_table, run_snakemake

# From an independent scikit-learn script; docs/performance.md gives its settings.
REFERENCE_AUC = {
    **{"1-1": 0.85, "1-2": 0.73, "1-3": 0.88, "1-4": 0.62, "2-2": 0.82},
    **{"2-3": 0.88, "3-3": 0.86, "4-1": 0.85, "5-1": 0.80},
}


@pytest.mark.slow
def test_demo_aucs_match_scikit_learn_reference(tmp_path):
    config = yaml.safe_load((REPOSITORY_ROOT / "config.yaml").read_text())
    del config["selection"], config["groups"]["tracts"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    overrides = ["ensemble={balancing: [none]}", "evaluation={protocols: [nested]}"]
    run_snakemake(tmp_path, "results/tables/summary.tsv", "--config", *overrides)
    aucs = (
        read_result_table(tmp_path, "summary").query("metric == 'auc'").set_index("configuration")
    )
    assert len(aucs) == 18
    assert aucs["mean"][list(REFERENCE_AUC)].to_dict() == pytest.approx(REFERENCE_AUC, abs=0.05)


def test_tract_means_equal_means_of_profiles():
    def read_example_table(name):
        return pd.read_csv(
            REPOSITORY_ROOT / f"examples/als-tracts/{name}.csv", index_col="subjectID"
        )

    file_stems = {"FA": "fa", "MD": "md", "RD": "rd", "LD": "ad"}
    nodes = pd.concat(
        [read_example_table(name).add_prefix(f"{key}_") for key, name in file_stems.items()], axis=1
    )
    means = nodes.T.groupby(lambda node: node.rpartition("_")[0]).mean().T
    pd.testing.assert_frame_equal(
        read_example_table("means"), means, check_like=True, rtol=1e-5, atol=0
    )
