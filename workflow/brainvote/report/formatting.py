"""Display names, formatting of numbers and lists, and rendering of the Jinja templates.

Metrics and the chance level come from the task, and model families from `MODELS`.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from brainvote.experiment.definition import Configuration
from brainvote.models.registry import MODELS
from brainvote.tasks.classification import Classification
from brainvote.tasks.metrics import ADJUSTED_AUC_NAME

MAX_LISTED_GROUP_COUNT = 6
BALANCING_NAMES = {
    "none": "As sampled",
    "iht": "Undersampled by instance hardness (IHT)",
    "weights": "With class weights",
}
PROTOCOL_NAMES = {"nested": "nested", "paper": "paper (replication)"}

PRIMARY_METRIC = Classification.primary_metric
# One level serves the whole report, because the primary metric's does not depend on class sizes.
CHANCE_LEVEL = PRIMARY_METRIC.get_chance_level(np.ones(2, np.int64))
# The display name of each metric, in the order of the score tables: the AUCs, then alphabetical.
METRIC_DISPLAY_NAMES = {ADJUSTED_AUC_NAME: f"adjusted {PRIMARY_METRIC.display_name}"} | {
    metric.name: metric.display_name
    for metric in sorted(
        Classification.metrics, key=lambda metric: (metric != PRIMARY_METRIC, metric.name)
    )
}
METRIC_HEADINGS = {name: text[0].upper() + text[1:] for name, text in METRIC_DISPLAY_NAMES.items()}


def format_enumeration(items: Iterable[object], conjunction: str = "and") -> str:
    """Join `items` as "a, b and c"."""
    *leading, last = [str(item) for item in items] or [""]
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_name_list(cell: str) -> str:
    """Enumerate a table cell's comma-separated names; a comma within parentheses separates none."""
    return format_enumeration(re.split(r", (?![^(]*\))", cell))


def format_estimate(estimate: float, ci_low: float, ci_high: float) -> str:
    """Format a score as "0.84 (95% interval 0.68 to 0.98)"."""
    return f"{estimate:.2f} (95% interval {ci_low:.2f} to {ci_high:.2f})".replace("-", "−")


def add_article(noun: str) -> str:
    """Prefix "a" or "an" to `noun`, according to its first letter."""
    return f"{'an' if noun[0].lower() in 'aeiou' else 'a'} {noun}"


def format_short_description(configuration: Configuration) -> str:
    """Return a configuration's description, with a long list of groups replaced by its length."""
    members = configuration.members
    if len(members) <= MAX_LISTED_GROUP_COUNT:
        return configuration.description
    return configuration.description.replace(", ".join(members), f"{len(members)} groups")


def format_measurement(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 100 upwards."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_p_value(p: float) -> str:
    """Format `p` with three decimals, so that 0.048 and 0.052 differ; NaN becomes a dash."""
    return "–" if p != p else "< 0.001" if p < 0.001 else f"{p:.3f}"


def format_p_statement(p: float) -> str:
    """Format `p` as "p = 0.048" or "p < 0.001"."""
    return f"p {format_p_value(p)}" if p < 0.001 else f"p = {format_p_value(p)}"


_JINJA_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_JINJA_ENVIRONMENT.globals.update(
    balancing_names=BALANCING_NAMES,
    metric_display_names=METRIC_DISPLAY_NAMES,
    metric_headings=METRIC_HEADINGS,
    adjusted_metric_name=ADJUSTED_AUC_NAME,
    primary_metric=PRIMARY_METRIC,
    chance_level=CHANCE_LEVEL,
    models=MODELS,
    format_estimate=format_estimate,
    format_measurement=format_measurement,
)
_JINJA_ENVIRONMENT.filters.update(
    add_article=add_article,
    format_short_description=format_short_description,
    format_enumeration=format_enumeration,
    format_name_list=format_name_list,
    format_p_statement=format_p_statement,
    format_p_value=format_p_value,
)


def render_template(template_name: str, /, **values: Any) -> Markup:
    """Render a template of this package, escaping every value that is not `Markup`."""
    return Markup(_JINJA_ENVIRONMENT.get_template(template_name).render(values))
