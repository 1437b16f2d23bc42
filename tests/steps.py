"""Run one step of the study in the working directory, in this process."""

import json
from types import SimpleNamespace

from brainvote.pipeline.plan import Plan
from brainvote.pipeline.step import STEPS, decode_arguments, encode_settings
from brainvote.validation.inputs import check_study


def run_step(function, cohort="everyone", **files):
    """Call `function` for the ensemble's HC-vs-AD, with its planned settings and with `files`."""
    get_settings = STEPS[function.__name__].settings
    wildcards = SimpleNamespace(study="ensemble", contrast="HC-vs-AD", cohort=cohort)
    settings = encode_settings(get_settings(Plan(check_study()), wildcards))
    paths = {name: list(map(str, value)) for name, value in files.items()}
    function(**decode_arguments(function, json.loads(settings.arguments), paths))
