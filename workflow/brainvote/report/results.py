"""The result tables as the report reads them, and the sentence that states each conclusion.

Functions that take `tables` expect them filtered to one study, contrast, protocol and balancing,
unless their docstring says otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from brainvote.dataset.stratification import LEAVE_SITE_OUT
from brainvote.experiment.definition import Configuration
from brainvote.experiment.presets import list_ensemble_configurations, list_method_configurations
from brainvote.report.formatting import (
    BALANCING_NAMES,
    CHANCE_LEVEL,
    MAX_LISTED_GROUP_COUNT,
    METRIC_DISPLAY_NAMES,
    PRIMARY_METRIC,
    add_article,
    format_enumeration,
    format_estimate,
    format_name_list,
    format_short_description,
)
from brainvote.tasks.base import SIGNIFICANCE_LEVEL
from brainvote.tasks.metrics import ADJUSTED_AUC_NAME, METRIC_NAMES, compute_metrics, predict_labels
from brainvote.utils.io import encode_file_name
from brainvote.utils.typing import FloatArray, IntArray

# Duplicates `evaluation.statistics`, whose import of SciPy would be a sixth of the report's time.
_STRING_COLUMNS = [
    *("contrast", "id", "visit", "label", "members", "group", "feature", "region", "atlas"),
    *("variable", "level", "class", "high_suggests", "extreme_suggests"),
    *("adjusted_for", "baseline_covariates", "note", "permutation_test"),
]
_OPENINGS_BY_ANSWER = {
    "yes": "Yes.",
    "no": "No, not significantly better than chance.",
    "untestable": "Untestable.",
}


@dataclass(frozen=True)
class ResultTables:
    """The tables of results/tables; each field is named after its file."""

    predictions: pd.DataFrame
    summary: pd.DataFrame
    comparisons: pd.DataFrame
    choices: pd.DataFrame
    winners: pd.DataFrame
    conclusions: pd.DataFrame
    added_value: pd.DataFrame
    scans: pd.DataFrame
    # These three exist only in the selection study.
    selected: pd.DataFrame = field(default_factory=pd.DataFrame)
    subsets: pd.DataFrame = field(default_factory=pd.DataFrame)
    timings: pd.DataFrame = field(default_factory=pd.DataFrame)
    # This applies to the whole contrast, whichever study, protocol and balancing it names.
    demographics: pd.DataFrame = field(default_factory=pd.DataFrame)
    permutations: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def read(cls, paths: Sequence[Path]) -> Self:
        """Read the files among `paths` whose stem names a field."""
        names = {table.name for table in fields(cls)}
        return cls(**{path.stem: read_result_table(path) for path in paths if path.stem in names})

    def filter_rows(self, **values: str) -> Self:
        """Return every table reduced to the rows whose columns equal `values`."""
        return type(self)(*(select_rows(table, **values) for table in vars(self).values()))

    @cached_property
    def conclusion(self) -> dict[str, Any]:
        """The one row of `conclusions`; the tables must be filtered as the module describes."""
        return self.conclusions.iloc[0].to_dict()

    @property
    def has_adjusted_score(self) -> bool:
        """Whether there are covariates, and enough overlap in them for an estimate."""
        row = self.conclusion
        return row["metric"] == ADJUSTED_AUC_NAME and pd.notna(row["estimate"])

    @property
    def auc_names(self) -> list[str]:
        """The adjusted AUC, if there is one, and then the unadjusted AUC."""
        return [ADJUSTED_AUC_NAME] * self.has_adjusted_score + [PRIMARY_METRIC.name]

    @property
    def metric_names(self) -> list[str]:
        """The metrics to display, in the order of the score tables."""
        return [name for name in METRIC_DISPLAY_NAMES if name in (*self.auc_names, *METRIC_NAMES)]

    @property
    def selection_metric_name(self) -> str:
        """The metric that selected the best configuration."""
        is_testable = self.conclusion["above_chance"] != "untestable"
        return self.conclusion["metric"] if is_testable else PRIMARY_METRIC.name


def read_result_table(path: Path) -> pd.DataFrame:
    """Read a TSV table. Empty numeric cells become NaN; strings such as `007` or `NA` are kept."""
    dtypes = dict.fromkeys(_STRING_COLUMNS, str)
    table = pd.read_csv(path, sep="\t", dtype=dtypes, keep_default_na=False, na_values=[""])
    return table.fillna(dict.fromkeys(_STRING_COLUMNS, ""))


def select_rows(table: pd.DataFrame, **values: str) -> pd.DataFrame:
    """Return the rows of `table` whose columns equal `values`."""
    if table.empty:
        return table
    # NumPy compares strings several times faster than pandas.
    matches = [np.asarray(table[column]) == value for column, value in values.items()]
    return table[np.all(matches, axis=0)]


def extract_probabilities_and_labels(
    predictions: pd.DataFrame, classes: Sequence[str], column: str = "probability"
) -> tuple[FloatArray, IntArray]:
    """Convert rows of the predictions table to arrays.

    `column` is "probability" or "calibrated_probability".

    Returns
    -------
    probabilities : shape (row_count, class_count)
    labels : shape (row_count,)
        The index of each row's true class in `classes`.
    """
    labels = predictions["label"].map(list(classes).index).to_numpy(int)
    if len(classes) > 2:
        return predictions[[f"{column}_{name}" for name in classes]].to_numpy(), labels
    positive = predictions[column].to_numpy()
    return np.column_stack([1 - positive, positive]), labels


def compute_scores(probabilities: FloatArray, labels: IntArray) -> dict[str, float]:
    """Score `probabilities` of shape (row_count, class_count) by every metric."""
    scores = compute_metrics(probabilities[None], labels)[:, 0]
    return dict(zip(METRIC_NAMES, scores.tolist(), strict=True))


def list_baselines(configurations: Sequence[Configuration]) -> list[Configuration]:
    """List the baselines: the single groups and their concatenation, or the selection methods."""
    return [
        configuration
        for configuration in configurations
        if configuration.rule == "method"
        or (configuration.rule != "fixed-k" and len(configuration.classifier_names) == 1)
    ]


def format_conclusion(
    tables: ResultTables, configurations: Sequence[Configuration], protocol: str
) -> str:
    """State the row of `conclusions.tsv`: the answer, the best configuration and its scores.

    Parameters
    ----------
    tables
        The results of `protocol`.
    configurations
        All configurations that were compared.
    protocol
        Under "paper", the text makes no claim about unseen participants.
    """
    row = tables.conclusion
    best = {item.label: item for item in configurations}[row["configuration"]]
    best_name = f"{best.label}, {format_short_description(best)}"
    noun = "method" if best.rule == "method" else "configuration"
    subject = f"{'best' if len(list_baselines(configurations)) > 1 else 'one'} {noun}"
    score_name = PRIMARY_METRIC.display_name
    unadjusted = format_estimate(
        row["unadjusted_auc"], row["unadjusted_ci_low"], row["unadjusted_ci_high"]
    )
    comparison = _format_baseline_comparison(tables, best, configurations)
    if protocol == "paper":
        return (
            f"In this replication of the published procedure the {subject} is {best_name}, with "
            f"{add_article(score_name)} of {unadjusted}.{comparison} That score overstates the "
            "performance in unseen participants, which only the nested protocol estimates."
        )

    estimate = format_estimate(row["estimate"], row["ci_low"], row["ci_high"])
    covariates = format_name_list(row["adjusted_for"])
    if not covariates:
        score = f"an estimated {score_name} of {estimate} in unseen participants"
    elif row["above_chance"] == "untestable":
        score = f"an unadjusted {score_name} of {unadjusted}, which may reflect only {covariates}"
        if tables.has_adjusted_score:
            score += f"; the adjusted {score_name}, {estimate}, rests on too few participants"
    else:
        score = (
            f"an estimated {score_name} of {estimate} in unseen participants, adjusted for "
            f"{covariates}; the unadjusted {score_name} is {unadjusted}"
        )
    sentences = _OPENINGS_BY_ANSWER[row["above_chance"]], row["note"], f"The {subject} is"
    text = f"{' '.join(filter(None, sentences))} {best_name}, with {score}."
    return text + comparison if row["above_chance"] == "yes" else text


def _format_baseline_comparison(
    tables: ResultTables, best: Configuration, configurations: Sequence[Configuration]
) -> str:
    """Return the sentence, after a space, on which baselines score significantly below `best`."""
    tests = select_rows(
        tables.comparisons,
        metric=tables.selection_metric_name,
        test="corrected-t",
        better=best.label,
    )
    q_values = dict(zip(tests["worse"], tests["q"], strict=True))
    baselines = [baseline for baseline in list_baselines(configurations) if baseline != best]
    inferior = [baseline for baseline in baselines if q_values[baseline.label] < SIGNIFICANCE_LEVEL]
    indistinguishable = [baseline for baseline in baselines if baseline not in inferior]
    clauses = []
    if inferior:
        clauses.append(f"outperforms {_format_baseline_names(inferior, 'and')}")
    if indistinguishable:
        names = _format_baseline_names(indistinguishable, "or")
        clauses.append(f"does not differ significantly from {names}")
    return f" It {', but '.join(clauses)}." if clauses else ""


def _format_baseline_names(baselines: Sequence[Configuration], conjunction: str) -> str:
    """Enumerate `baselines`, replacing a long list of single groups by its length."""
    names = [baseline.description for baseline in baselines if baseline.rule == "vote"]
    if len(names) > MAX_LISTED_GROUP_COUNT:
        names = [f"{len(names)} single groups"]
    names += [baseline.label for baseline in baselines if baseline.rule == "method"]
    names += ["the concatenation" for baseline in baselines if baseline.rule == "concatenation"]
    return format_enumeration(names, conjunction)


class ProtocolResults:
    """The results of one section under one protocol.

    Attributes
    ----------
    conclusion_text
        The result of `format_conclusion`.
    has_competitors
        Whether the best configuration was selected from several.
    corrected_scores
        The best configuration's bias-corrected score and interval, by metric name.
    summary
        The rows of the summary table, by configuration label and metric name.
    training_seconds
        CPU seconds per fold, by configuration label; empty in the ensemble study.
    """

    def __init__(
        self,
        tables: ResultTables,
        protocol: str,
        configurations: Sequence[Configuration],
        classes: Sequence[str],
    ) -> None:
        self.tables = tables
        self.protocol = protocol
        self.classes = classes
        self.best_label = tables.conclusion["configuration"]
        self.has_competitors = sum(item.is_competing for item in configurations) > 1
        self.conclusion_text = format_conclusion(tables, configurations, protocol)
        self.corrected_scores = tables.winners.set_index("metric").to_dict("index")
        self.summary = tables.summary.set_index(["configuration", "metric"]).to_dict("index")
        self.training_seconds = {
            row.configuration: row.seconds_per_fold for row in tables.timings.itertuples()
        }
        self.best_predictions = select_rows(tables.predictions, configuration=self.best_label)
        self._probabilities, self._labels = extract_probabilities_and_labels(
            self.best_predictions, classes
        )

    @cached_property
    def majority_class_scores(self) -> dict[str, float]:
        """The score by each metric of always predicting the most frequent class."""
        predicted = np.full(len(self._labels), np.bincount(self._labels).argmax())
        scores = compute_scores(np.eye(len(self.classes))[predicted], self._labels)
        return scores | {ADJUSTED_AUC_NAME: CHANCE_LEVEL}

    def get_mean_score(self, label: str, metric_name: str = PRIMARY_METRIC.name) -> float:
        """Return a score of the configuration `label`, averaged over folds."""
        return self.summary[label, metric_name]["mean"]

    @cached_property
    def permutation_tests(self) -> dict[str, dict[str, Any]]:
        """The permutations table's rows for the conclusion's metric, by configuration label."""
        rows = select_rows(self.tables.permutations, metric=self.tables.conclusion["metric"])
        return {row["configuration"]: row for row in rows.to_dict("records")}

    @property
    def added_value(self) -> dict[str, Any]:
        """The row of the added value table; empty if there is none."""
        return next(iter(self.tables.added_value.to_dict("records")), {})

    @cached_property
    def confusion_matrix(self) -> FloatArray:
        """The best configuration's scan counts per repeat, as true class by predicted class."""
        counts = np.zeros((len(self.classes),) * 2)
        np.add.at(counts, (self._labels, predict_labels(self._probabilities)), 1)
        return counts / self.best_predictions["repeat"].nunique()

    @cached_property
    def misclassified_subjects(self) -> pd.DataFrame:
        """The subjects that the best configuration misclassifies, by descending error rate.

        A subject whose label changes between visits has a row for each label.
        """
        predicted = predict_labels(self._probabilities)
        is_wrong = predicted != self._labels
        true_class_probability = self._probabilities[np.arange(len(predicted)), self._labels]
        index = pd.MultiIndex.from_frame(self.best_predictions[["id", "label"]])
        error_counts = pd.DataFrame(np.eye(len(self.classes))[predicted] * is_wrong[:, None], index)
        subjects = (
            pd.DataFrame({"wrong": is_wrong, "probability": true_class_probability}, index)
            .groupby(["id", "label"])
            .agg(
                tests=("wrong", "size"), wrong=("wrong", "sum"), probability=("probability", "mean")
            )
        )
        modal_errors = error_counts.groupby(["id", "label"]).sum().to_numpy().argmax(axis=1)
        subjects = subjects.assign(taken_for=np.take(self.classes, modal_errors))
        subjects = subjects[subjects["wrong"] > 0]
        order = np.lexsort((subjects["probability"], -subjects["wrong"] / subjects["tests"]))
        return subjects.iloc[order].reset_index()


@dataclass(frozen=True)
class ReportSection:
    """The results of one study, contrast and balancing, under all protocols.

    `configuration_members` is the value of `ensemble.configurations`, if it is set.
    """

    study: str
    contrast: str
    balancing: str
    title: str
    classes: Sequence[str]
    groups: Sequence[str]
    tables: ResultTables
    configuration_members: Sequence[Sequence[str]] | None = None

    @cached_property
    def configurations(self) -> list[Configuration]:
        """The configurations that the study compared, in table order."""
        if self.study == "ensemble":
            return list_ensemble_configurations(self.groups, self.configuration_members)
        return list_method_configurations(
            self.tables.summary["configuration"].unique(), self.groups
        )

    @cached_property
    def protocol_results(self) -> dict[str, ProtocolResults]:
        """The results by protocol name, except for leave-site-out."""
        return {
            name: ProtocolResults(
                self.tables.filter_rows(protocol=name), name, self.configurations, self.classes
            )
            for name in self.tables.summary["protocol"].unique()
            if name != LEAVE_SITE_OUT
        }

    @cached_property
    def leave_site_out_tables(self) -> ResultTables:
        """The rows of the leave-site-out protocol."""
        return self.tables.filter_rows(protocol=LEAVE_SITE_OUT)

    @cached_property
    def site_scores(self) -> dict[str, Any]:
        """The leave-site-out scores of the primary protocol's best configuration, by metric.

        Selecting the configuration by these scores would bias them.
        """
        rows = select_rows(
            self.leave_site_out_tables.summary, configuration=self.primary.best_label
        )
        return rows.set_index("metric").to_dict("index")

    @property
    def primary(self) -> ProtocolResults:
        """The results under `nested`, or under `paper` if only that protocol ran."""
        return next(iter(self.protocol_results.values()))

    @property
    def best_members(self) -> tuple[str, ...]:
        """The feature groups of the primary protocol's best configuration."""
        label = self.primary.best_label
        return next(item.members for item in self.configurations if item.label == label)

    @property
    def optimism(self) -> dict[str, float]:
        """The unadjusted AUC under `paper` minus that under `nested`, by label, if both ran."""
        if not {"paper", "nested"} <= self.protocol_results.keys():
            return {}
        paper, nested = self.protocol_results["paper"], self.protocol_results["nested"]
        labels = [
            configuration.label
            for configuration in self.configurations
            if configuration.rule != "fixed-k"
        ]
        return {
            label: paper.get_mean_score(label) - nested.get_mean_score(label) for label in labels
        }

    def get_figure_stem(self, directory: Path, *name_parts: str) -> Path:
        """Return the path, without a suffix, of one of this section's figures."""
        return directory / "_".join([encode_file_name(self.contrast), self.balancing, *name_parts])


def build_sections(tables: ResultTables, overview: Mapping[str, Any]) -> list[ReportSection]:
    """Split the unfiltered `tables` into a section for each contrast, study and balancing."""
    contrasts, studies = overview["contrasts"], overview["studies"]
    sections = []
    for contrast in contrasts:
        for study, settings in studies.items():
            for balancing in settings["balancing"]:
                title = [contrast["name"]] * (len(contrasts) > 1)
                title += [f"{study.capitalize()} study", BALANCING_NAMES[balancing]]
                keys = {"study": study, "contrast": contrast["name"], "balancing": balancing}
                sections.append(
                    ReportSection(
                        **keys,
                        title=" · ".join(title),
                        classes=contrast["classes"],
                        groups=settings["groups"],
                        tables=tables.filter_rows(**keys),
                        configuration_members=settings.get("configurations"),
                    )
                )
    return sections
