"""False claims, bias, coverage and power, on simulated cohorts whose truth is known.

Each cohort of designs.py is written as a study, passes the input check, and runs in this process
through the functions of the workflow: `nested`, with 5 folds, 3 inner folds, one repeat, the
balancing `weights` and a small grid of each family. A cohort's index is its seed.
"""

import argparse
import io
import json
import warnings
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import pandas as pd
import yaml
from scipy.stats import mannwhitneyu
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from brainvote.evaluation.comparison import evaluate_experiment
from brainvote.evaluation.permutations import NullDistribution
from brainvote.evaluation.scoring import Scoring, apply_permutation_test
from brainvote.experiment.definition import Experiment
from brainvote.experiment.execution import cross_validate_experiment
from brainvote.experiment.presets import build_ensemble
from brainvote.features.group import FeatureGroup
from brainvote.inference.predictor import Predictor
from brainvote.model_selection.undersampling import TuningSettings
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.step import STEPS, decode_arguments, encode_settings
from brainvote.pipeline.steps.experiment import make_covariate_terms, make_outer_splits
from brainvote.selection.pool import FeaturePool
from brainvote.splits import CovariateTerms, OuterSplits
from brainvote.validation.inputs import check_study
from designs import CLASS_NAMES, EFFECT_DESIGNS, NULL_DESIGNS, PERMUTATION_DESIGNS, format_names

FOLD_COUNT = 5
GRIDS = {
    "svm": {"C": [0.1, 1], "degree": [1], "gamma": [1]},
    "forest": {"trees": [50]},
    "mlp": {"activation": ["relu"], "layers": [1], "units": [8]},
}
# Twenty runs of every cohort are affordable with one family.
PERMUTATION_GRIDS = {"svm": {"C": [1], "degree": [1], "gamma": []}}
PERMUTATION_COUNT = 19
SETTINGS = TuningSettings("weights", inner_fold_count=3, seed=0)


@dataclass(frozen=True)
class PreparedStudy:
    """What the workflow's first jobs make of a `SimulatedCohort`."""

    experiment: Experiment
    pool: FeaturePool
    splits: OuterSplits
    covariates: CovariateTerms

    def evaluate(self):
        """Return the result tables of the `nested` branch."""
        splits = self.splits
        inner_splits = SETTINGS.make_inner_splits(self.pool.values, splits)
        predictions = cross_validate_experiment(self.experiment, self.pool, splits, inner_splits)
        class_names = CLASS_NAMES[: splits.class_count]
        return evaluate_experiment(
            self.experiment, predictions, {}, class_names, splits, inner_splits, self.covariates
        )


def prepare_study(cohort, grids=GRIDS):
    """Write `cohort` as a study, and run its input check and the jobs that precede fitting."""
    sheet = cohort.build_sheet()
    scans = sheet.filter(["participant_id", "visit"])
    blocks = np.hsplit(cohort.values.astype(np.float32), cohort.group_count)
    values_by_group = dict(zip(format_names("G", range(len(blocks))).tolist(), blocks, strict=True))
    feature_names = format_names("feature", range(blocks[0].shape[1]))
    config = {
        "samples": "participants.tsv",
        "contrasts": [CLASS_NAMES[: cohort.labels.max() + 1]],
        "groups": {name: {"table": f"{name}.csv"} for name in values_by_group},
        "ensemble": {},
        "evaluation": {"folds": FOLD_COUNT, "repeats": 1, "inner_folds": SETTINGS.inner_fold_count},
    }
    with TemporaryDirectory() as directory, chdir(directory):
        sheet.to_csv("participants.tsv", sep="\t", index=False)
        for name, values in values_by_group.items():
            table = scans.join(pd.DataFrame(values, columns=feature_names))
            table.to_csv(f"{name}.csv", index=False)
        Path("config.yaml").write_text(yaml.safe_dump(config | cohort.config))
        plan = Plan(check_study())
        run_step(make_outer_splits, plan, volumes=[], near_duplicates=[], splits=["splits.npz"])
        run_step(make_covariate_terms, plan, volumes=[], covariates=["covariates.npz"])
        splits = OuterSplits.load(Path("splits.npz"))
        covariates = CovariateTerms.load(Path("covariates.npz"))
    keys = [
        {"id": row["participant_id"], "visit": str(row.get("visit", ""))}
        for row in scans.to_dict("records")
    ]
    groups = {
        name: FeatureGroup.from_rows(keys, feature_names, values)
        for name, values in values_by_group.items()
    }
    pool = FeaturePool.from_groups(groups, [], splits)
    return PreparedStudy(build_ensemble(list(groups), grids), pool, splits, covariates)


def run_step(function, plan, **files):
    """Call a step for the only contrast of `plan`, as its job would."""
    (contrast,) = plan.contrasts
    wildcards = SimpleNamespace(study="ensemble", contrast=contrast, cohort="everyone")
    settings = encode_settings(STEPS[function.__name__].settings(plan, wildcards))
    function(**decode_arguments(function, json.loads(settings.arguments), files))


def run_peer(cohort):
    """Score scikit-learn's SVM and forest after neuroCombat and confound regression.

    The peer gets what the config declares. neuroCombat harmonizes all scans without labels, and
    the regression is fitted in each fold. A claim is a one-tailed Mann–Whitney p below 0.025.
    """
    from neuroCombat import neuroCombat

    sheet, values, labels = cohort.build_sheet(), cohort.values, cohort.labels
    if "site" in cohort.config.get("columns", {}):
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            values = neuroCombat(values.T, sheet[["site"]], "site")["data"].T
    confounds = sheet[cohort.config.get("confounds", [])]
    confounds = confounds.to_numpy() if confounds.empty else pd.get_dummies(confounds).to_numpy()
    models = {"SVM": SVC(), "forest": RandomForestClassifier(20, random_state=0)}
    classes = [1] if labels.max() == 1 else np.unique(labels)
    scores = {name: np.empty((len(labels), len(classes))) for name in models}
    folds = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
    for training, test in folds.split(values, labels, sheet["participant_id"]):
        features = StandardScaler().fit(values[training]).transform(values)
        if confounds.size:
            regression = LinearRegression().fit(confounds[training], features[training])
            features -= regression.predict(confounds)
        for model in models.values():
            model.fit(features[training], labels[training])
        scores["SVM"][test] = models["SVM"].decision_function(features[test]).reshape(len(test), -1)
        scores["forest"][test] = models["forest"].predict_proba(features[test])[:, classes]
    record = {}
    for name, columns in scores.items():
        pairs = list(zip(columns.T, labels == np.array(classes)[:, None], strict=True))
        p_values = [
            mannwhitneyu(column[mask], column[~mask], alternative="greater").pvalue
            for column, mask in pairs
        ]
        record[f"{name} AUC"] = np.mean([roc_auc_score(mask, column) for column, mask in pairs])
        record[f"{name} claims %"] = min(p_values) * len(classes) < 0.025
    return record


def measure_null_cohort(cohort):
    """Return the headline of a cohort without a disease effect, and what is claimed of it."""
    tables = prepare_study(cohort).evaluate()
    conclusion, p_values = tables["conclusions"].iloc[0], tables["added_value"]["p"]
    return {
        "adjusted AUC": conclusion["estimate"],
        "false claims %": conclusion["above_chance"] == "yes",
        "untestable %": conclusion["above_chance"] == "untestable",
        "added value claimed %": p_values.iloc[0] < 0.05 if len(p_values) else np.nan,
        "unadjusted AUC": conclusion["unadjusted_auc"],
    }


def measure_effect_cohort(cohort):
    """Compare the headline with the unconfounded study's, and the final model's on fresh scans."""
    study, fresh = prepare_study(cohort), cohort.fresh
    conclusion = study.evaluate()["conclusions"].iloc[0]
    unconfounded = replace(cohort, values=cohort.unconfounded_values, columns={}, config={})
    inner_splits = SETTINGS.make_inner_splits(study.pool.values, study.splits, is_final=True)
    predictor = Predictor.fit(study.experiment, study.pool, study.splits, inner_splits)
    ((group_name, classifier),) = predictor.classifiers.items()
    columns = pd.DataFrame(fresh.columns)
    sites = np.unique(columns["site"], return_inverse=True)[1] if "site" in columns else -1
    probabilities = classifier.predict(
        {group_name: fresh.values.astype(np.float32)},
        columns.filter(["age"]).to_numpy(float),
        np.broadcast_to(sites, len(columns)),
    )
    fresh_auc = roc_auc_score(fresh.labels, probabilities[:, 1])
    return {
        "AUC without confounding": prepare_study(unconfounded)
        .evaluate()["conclusions"]["estimate"]
        .iloc[0],
        "adjusted AUC": conclusion["estimate"],
        "above chance %": conclusion["above_chance"] == "yes",
        "AUC on a fresh matched sample": fresh_auc,
        "interval covers it %": conclusion["ci_low"] <= fresh_auc <= conclusion["ci_high"],
        "interval width": conclusion["ci_high"] - conclusion["ci_low"],
    }


def measure_permutation_test(cohort):
    """Return the outcome of the permutation test."""
    study = prepare_study(cohort, PERMUTATION_GRIDS)
    tables, scoring = study.evaluate(), Scoring(study.splits, study.covariates)
    null = NullDistribution.from_permutations(
        study.experiment, study.pool, scoring, SETTINGS, range(PERMUTATION_COUNT)
    )
    permutations = null.build_table(tables["summary"], scoring.metrics)
    conclusion = apply_permutation_test(tables["conclusions"], permutations).iloc[0]
    return {
        "adjusted AUC": conclusion["estimate"],
        "test rejects %": conclusion["permutation_test"] == "yes",
        "test untestable %": conclusion["permutation_test"] == "untestable",
        "labels moved %": null.moved_shares.mean(),
    }


# By the header of each table's first column: its designs, and the function that measures a cohort.
TABLES = {
    "no disease effect": (NULL_DESIGNS, measure_null_cohort),
    "a true effect": (EFFECT_DESIGNS, measure_effect_cohort),
    "permutation test": (PERMUTATION_DESIGNS, measure_permutation_test),
}


def measure_design(name, simulate, measure, cohort_count, peer_count=0, records_path=None):
    """Return a row for each cohort, with the peer's results in the first `peer_count`.

    Rows in `records_path` are reused, and new ones are added to it.
    """
    has_records = records_path is not None and records_path.exists()
    records = pd.read_csv(records_path, sep="\t").to_dict("records") if has_records else []
    for index in range(len(records), cohort_count):
        cohort = simulate(np.random.default_rng([crc32(name.encode()), index]))
        record = measure(cohort) | (run_peer(cohort) if index < peer_count else {})
        records.append({key: float(value) for key, value in record.items()})
        if records_path:
            pd.DataFrame(records).to_csv(records_path, sep="\t", index=False)
    return pd.DataFrame(records[:cohort_count])


def format_mean(column):
    """Format the mean of a column of records; a name that ends in % marks a proportion."""
    if column.isna().all():
        return "–"
    return f"{column.mean():.1%}" if column.name.endswith("%") else f"{column.mean():.3f}"


def main():
    names = [name for designs, _ in TABLES.values() for name in designs]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=200)
    parser.add_argument("--permutation-cohorts", type=int, default=100)
    parser.add_argument("--peer-cohorts", type=int, default=30)
    parser.add_argument("--designs", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument(
        "--records", type=Path, help="directory of each cohort's results, from which a run resumes"
    )
    parser.add_argument(
        "--thickness",
        type=Path,
        help="CSV of real scans with the columns age, L_* and R_*, for the design `thickness`",
    )
    options = parser.parse_args()
    if options.records:
        options.records.mkdir(parents=True, exist_ok=True)
    for header, (designs, measure) in TABLES.items():
        counts = options.cohorts, options.peer_cohorts
        if designs is PERMUTATION_DESIGNS:
            counts = options.permutation_cohorts, 0
        for index, name in enumerate(name for name in designs if name in options.designs):
            title, simulate = designs[name]
            if name == "thickness":
                if options.thickness is None:
                    continue
                simulate = partial(simulate, table=pd.read_csv(options.thickness))
            records_path = options.records and options.records / f"{name}.tsv"
            records = measure_design(name, simulate, measure, *counts, records_path)
            if index == 0:
                columns = [header, "cohorts", *records.columns.str.removesuffix(" %")]
                print(f"\n| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
            cells = [format_mean(column) for _, column in records.items()]
            print(f"| {title} | {len(records)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
