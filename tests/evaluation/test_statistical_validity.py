"""A seeded subset of benchmarks/statistical_validity.py, from sample sheet to conclusion."""

from importlib import import_module

import pandas as pd
import pytest

from studies import REPOSITORY_ROOT


@pytest.fixture
def measure_designs(monkeypatch):
    """Return a function that measures the first cohorts of the named designs."""
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "benchmarks")
    benchmark = import_module("statistical_validity")

    def measure_cohorts(names, cohort_count):
        return pd.concat(
            benchmark.measure_design(name, designs[name][1], measure, cohort_count)
            for designs, measure in benchmark.TABLES.values()
            for name in names
            if name in designs
        )

    return measure_cohorts


def test_confounded_noise_is_not_above_chance(measure_designs):
    records = measure_designs(["skewed", "log-normal", "undeclared"], 2)
    assert records["unadjusted AUC"].mean() > 0.6
    assert 0.42 < records["adjusted AUC"].mean() < 0.56
    assert not records[["false claims %", "untestable %", "added value claimed %"]].any(axis=None)


@pytest.mark.slow
def test_sites_clusters_and_three_classes_give_no_false_claims(measure_designs):
    names = ["matched-sites", "covariance", "families", "rescans", "visits", "three-classes"]
    records = measure_designs(names, 3)
    assert 0.44 < records["adjusted AUC"].mean() < 0.54
    assert records["false claims %"].sum() <= 1


@pytest.mark.slow
def test_true_effect_survives_confounding(measure_designs):
    means = measure_designs(["effect-age", "effect-sites"], 3).mean()
    assert means["adjusted AUC"] == pytest.approx(means["AUC without confounding"], abs=0.08)
    assert means["above chance %"] > 0.8 and means["interval covers it %"] > 0.8
