"""Simulated cohorts whose truth is known, for statistical_validity.py.

Each design takes a random generator and returns a `SimulatedCohort`. Unless it says otherwise, it
has 120 participants and 100 features.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm

CLASS_NAMES = ["HC", "AD", "MCI"]
SUBJECT_COUNT, FEATURE_COUNT, AFFECTED_COUNT = 120, 100, 20
AGE_GAP = 1.5
FRESH_SUBJECT_COUNT = 4000
_AGE_CONFIG = {"confounds": ["age"]}
_SITE_CONFIG = {"columns": {"site": "site"}}


@dataclass(frozen=True)
class SimulatedCohort:
    """A study's inputs, with a row for each scan.

    Attributes
    ----------
    columns
        The sample sheet's further columns. `participant_id` defaults to one subject a row.
    config
        The keys that the study's config adds to those of the benchmark.
    unconfounded_values
        With a true effect: the features if the confound had no influence on them.
    fresh
        With a true effect: a large cohort from the same population, matched in the confound.
    """

    labels: np.ndarray
    values: np.ndarray
    columns: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    group_count: int = 1
    unconfounded_values: np.ndarray | None = None
    fresh: "SimulatedCohort | None" = None

    def build_sheet(self):
        """Return the sample sheet. Its ids sort in the order of the rows."""
        subject_ids = format_names("sub-", np.arange(len(self.labels)))
        diagnoses = np.array(CLASS_NAMES)[self.labels]
        return pd.DataFrame({"participant_id": subject_ids, "diagnosis": diagnoses} | self.columns)


def format_names(prefix, indices):
    return np.array([f"{prefix}{index:04}" for index in indices])


def convert_to_years(standard_ages):
    return (65 + 6 * standard_ages).round(1)


def draw_ages(rng, count=SUBJECT_COUNT):
    """Return labels, and standardized ages that are higher by `AGE_GAP` in patients."""
    labels = rng.permutation(count) % 2
    return labels, rng.normal(size=count) + AGE_GAP * (labels - 0.5)


def draw_noise(rng, count=SUBJECT_COUNT, feature_count=FEATURE_COUNT):
    return rng.normal(size=(count, feature_count))


def draw_matched_covariates(rng, count):
    return {"age": convert_to_years(rng.normal(size=count)), "sex": rng.choice(["F", "M"], count)}


def simulate_skewed_features(rng, zero_share=0.0, age_slope=0.0):
    """Log-normal features; the patients are older, and age is a configured confound."""
    labels, ages = draw_ages(rng)
    values = np.exp(draw_noise(rng) + age_slope * ages[:, None])
    values *= rng.random(values.shape) >= zero_share
    return SimulatedCohort(labels, values, {"age": convert_to_years(ages)}, _AGE_CONFIG)


def simulate_labels_from_age(rng, table):
    """Real regional thickness of 120 participants from `table`, with labels drawn from age."""
    rows = table.iloc[rng.choice(len(table), SUBJECT_COUNT, replace=False)]
    ages = rows["age"].to_numpy()
    labels = rng.random(len(ages)) < expit(AGE_GAP * (ages - ages.mean()) / ages.std())
    values = rows.filter(regex="^[LR]_").to_numpy()
    return SimulatedCohort(labels.astype(int), values, {"age": ages}, _AGE_CONFIG)


def simulate_matched_sites(rng):
    """Twelve sites with five patients and five controls each, and 1,000 features."""
    sites, labels = np.divmod(np.arange(SUBJECT_COUNT), 10)
    values = draw_noise(rng, feature_count=1000) + 0.5 * draw_noise(rng, 12, 1000)[sites]
    return SimulatedCohort(labels % 2, values, {"site": format_names("S", sites)}, _SITE_CONFIG)


def simulate_site_covariances(rng):
    """Three sites with 20%, 50% and 80% patients, each with its own factors and scales."""
    sites = np.arange(SUBJECT_COUNT) % 3
    labels = (rng.random(SUBJECT_COUNT) < 0.2 + 0.3 * sites).astype(int)
    loadings = rng.normal(0, 0.6, (3, 3, FEATURE_COUNT))[sites]
    values = draw_noise(rng) * rng.uniform(0.6, 1.6, (3, FEATURE_COUNT))[sites]
    values += np.einsum("sk,skf->sf", draw_noise(rng, feature_count=3), loadings)
    values += draw_noise(rng, 3)[sites]
    return SimulatedCohort(labels, values, {"site": format_names("S", sites)}, _SITE_CONFIG)


def simulate_age_sex_and_sites(
    rng, site_count=8, count=SUBJECT_COUNT, is_declared=True, group_count=1
):
    """Age, sex and site all influence both the label and the features; age also by its square."""
    ages, sexes = rng.normal(size=count), rng.integers(2, size=count)
    sites = rng.permutation(count) % site_count
    logits = ages + (sexes - 0.5) + np.linspace(-1, 1, site_count)[sites]
    labels = (rng.random(count) < expit(logits)).astype(int)
    influences = np.column_stack([0.5 * ages, 0.2 * ages**2, 0.5 * sexes]) @ draw_noise(rng, 3)
    values = draw_noise(rng, count) * rng.uniform(0.8, 1.25, (site_count, 1))[sites]
    values += influences + 0.5 * draw_noise(rng, site_count)[sites]
    years, sex_names = convert_to_years(ages), np.array(["F", "M"])[sexes]
    if not is_declared:
        columns = {"AgeAtScan": years, "PTGENDER": sex_names, "SITE_ID": sites + 1}
        return SimulatedCohort(labels, values, columns)
    columns = {"age": years, "sex": sex_names, "site": format_names("S", sites)}
    config = {"confounds": ["age", "sex"], **_SITE_CONFIG}
    return SimulatedCohort(labels, values, columns, config, group_count)


def simulate_families(rng):
    """Forty families of three, who share a label and half of their variance."""
    families = np.arange(SUBJECT_COUNT) // 3
    values = draw_noise(rng) + draw_noise(rng, 40)[families]
    columns = {"Family_ID": format_names("F", families)}
    columns |= draw_matched_covariates(rng, SUBJECT_COUNT)
    return SimulatedCohort(families % 2, values, columns)


def simulate_rescans(rng):
    """Sixty participants, each scanned twice under unrelated ids."""
    subjects = rng.permutation(SUBJECT_COUNT) // 2
    values = draw_noise(rng, 60)[subjects] + 0.2 * draw_noise(rng)
    columns = {name: cells[subjects] for name, cells in draw_matched_covariates(rng, 60).items()}
    return SimulatedCohort(subjects % 2, values, columns)


def _expand_visits(visit_counts):
    """Return each scan's subject index, its visit number, and their columns in the sheet."""
    subjects = np.repeat(np.arange(len(visit_counts)), visit_counts)
    visits = np.concatenate([np.arange(count) for count in visit_counts])
    return subjects, visits, {"participant_id": format_names("sub-", subjects), "visit": visits}


def simulate_repeat_visits(rng):
    """Seventy participants with yearly visits: 1 to 3 for the older patients, else 1 to 4."""
    labels = np.arange(70) % 2
    subjects, visits, columns = _expand_visits(rng.integers(1, 5 - labels))
    ages = (rng.normal(size=70) + 0.8 * labels)[subjects] + visits / 6
    values = draw_noise(rng, 70)[subjects] + 0.5 * draw_noise(rng, len(subjects))
    values += 0.5 * ages[:, None] * draw_noise(rng, 1)
    config = {"columns": {"visit": "visit"}, **_AGE_CONFIG}
    columns |= {"age": convert_to_years(ages)}
    return SimulatedCohort(labels[subjects], values, columns, config)


def simulate_three_classes(rng):
    """Three classes of 50, each 0.6 SD older than the last, at three sites; log-normal features."""
    labels = np.arange(150) % 3
    ages = rng.normal(size=150) + 0.6 * (labels - 1)
    sites = np.where(rng.random(150) < 0.25, labels, rng.integers(3, size=150))
    values = np.exp(draw_noise(rng, 150) + 0.4 * ages[:, None]) + draw_noise(rng, 3)[sites]
    columns = {"age": convert_to_years(ages), "site": format_names("S", sites)}
    return SimulatedCohort(labels, values, columns, _AGE_CONFIG | _SITE_CONFIG)


def simulate_matched_classes(rng):
    """Age and sex are unrelated to the label, and the features are noise."""
    labels = np.arange(SUBJECT_COUNT) % 2
    return SimulatedCohort(labels, draw_noise(rng), draw_matched_covariates(rng, SUBJECT_COUNT))


def simulate_no_covariates(rng):
    """Sixty participants without covariates, and four groups of 25 features that share factors."""
    values = draw_noise(rng, 60) + 0.4 * draw_noise(rng, 60, 3) @ draw_noise(rng, 3)
    return SimulatedCohort((np.arange(60) < 26).astype(int), values, group_count=4)


def simulate_true_effect(rng, confound):
    """An effect on 20 features, with ages 1.5 SD apart or 15% to 85% patients at 12 sites."""
    age_slopes, site_shifts = 0.5 * draw_noise(rng, 1), 0.5 * draw_noise(rng, 12)

    def draw_cohort(count, is_matched):
        if confound == "age":
            labels, ages = draw_ages(rng, count)
            propensities, shifts = expit(AGE_GAP * ages), ages[:, None] * age_slopes
            name, cells, config = "age", convert_to_years(ages), _AGE_CONFIG
        else:
            sites = np.arange(count) % 12
            propensities, shifts = np.linspace(0.15, 0.85, 12)[sites], site_shifts[sites]
            labels = (rng.random(count) < propensities).astype(int)
            name, cells, config = "site", format_names("S", sites), _SITE_CONFIG
        values = draw_noise(rng, count)
        values[:, :AFFECTED_COUNT] += 0.55 * labels[:, None]
        # Keeping each participant with the probability of the other class matches the classes.
        is_kept = ~np.bool_(is_matched) | (rng.random(count) < np.abs(labels - propensities))
        return SimulatedCohort(
            labels[is_kept],
            (values + shifts)[is_kept],
            {name: cells[is_kept]},
            config,
            unconfounded_values=values[is_kept],
        )

    cohort = draw_cohort(SUBJECT_COUNT, is_matched=False)
    return replace(cohort, fresh=draw_cohort(FRESH_SUBJECT_COUNT, is_matched=True))


def simulate_sites_and_visits(rng, auc):
    """92 participants at 14 sites, with 1 to 8 visits each, and one feature whose AUC is `auc`.

    The sites have 30% to 70% patients, and shift the feature. Visits differ by 20% of its variance.
    """
    sites = rng.integers(14, size=92)
    labels = (rng.random(92) < np.linspace(0.3, 0.7, 14)[sites]).astype(int)
    subjects, _, columns = _expand_visits(rng.integers(1, 9, size=92))
    means = np.sqrt(0.8) * rng.normal(size=92) + np.sqrt(2) * norm.ppf(auc) * labels
    means += np.linspace(-0.5, 0.5, 14)[sites]
    values = means[subjects] + np.sqrt(0.2) * rng.normal(size=len(subjects))
    columns |= {"site": format_names("S", sites[subjects])}
    config = {"columns": {"visit": "visit", "site": "site"}}
    return SimulatedCohort(labels[subjects], values[:, None], columns, config)


# By the name on the command line: the row's title, and the design.
NULL_DESIGNS = {
    "skewed": ("skewed features; patients 1.5 SD older", simulate_skewed_features),
    "zeros": ("the same with 40% zeros", partial(simulate_skewed_features, zero_share=0.4)),
    "log-normal": (
        "log-normal features that grow with age",
        partial(simulate_skewed_features, age_slope=0.5),
    ),
    "thickness": ("real OASIS thickness; labels drawn from age", simulate_labels_from_age),
    "matched-sites": ("12 class-matched sites; 1,000 features", simulate_matched_sites),
    "covariance": ("3 unbalanced sites that differ in covariance", simulate_site_covariances),
    "8-sites": ("age, sex and 8 sites", simulate_age_sex_and_sites),
    "40-sites": (
        "age, sex and 40 sites; 200 participants",
        partial(simulate_age_sex_and_sites, site_count=40, count=200),
    ),
    "undeclared": (
        "age, sex and 8 sites, all undeclared",
        partial(simulate_age_sex_and_sites, is_declared=False),
    ),
    "families": ("40 undeclared families of three", simulate_families),
    "rescans": ("60 participants, each under two ids", simulate_rescans),
    "visits": ("70 participants with 1 to 4 visits; patients older", simulate_repeat_visits),
    "three-classes": ("three classes of 50 that differ in age and site", simulate_three_classes),
    "matched": ("age and sex unrelated to the label", simulate_matched_classes),
    "configurations": (
        "age, sex and 8 sites; the best of 6 configurations",
        partial(simulate_age_sex_and_sites, group_count=2),
    ),
    "no-covariates": ("no covariates; the best of 18 configurations", simulate_no_covariates),
}
EFFECT_DESIGNS = {
    "effect-age": ("ages 1.5 SD apart", partial(simulate_true_effect, confound="age")),
    "effect-sites": ("12 unbalanced sites", partial(simulate_true_effect, confound="site")),
}
PERMUTATION_DESIGNS = {
    "permutation-power": ("an AUC of 0.72", partial(simulate_sites_and_visits, auc=0.72)),
    "permutation-size": ("no effect", partial(simulate_sites_and_visits, auc=0.5)),
    "permutation-age": ("no effect; skewed features, patients older", simulate_skewed_features),
}
