"""Baselines from scikit-learn and, if it is installed, from Intel's scikit-learn-intelex."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from timing.harness import Baselines

_PACKAGES_BY_LIBRARY = {"scikit-learn": "sklearn", "intelex": "sklearnex"}

# Takes a path such as "svm.SVC", and returns that class of one library.
ClassLoader = Callable[[str], Any]


def make_library_baselines(
    time_baseline: Callable[[ClassLoader], float], suffix: str = ""
) -> Baselines:
    """Bind `time_baseline` to each library. Its key is the library's name plus `suffix`."""
    return {
        library + suffix: partial(time_baseline, partial(load_estimator_class, package))
        for library, package in _PACKAGES_BY_LIBRARY.items()
    }


def load_estimator_class(package: str, class_path: str) -> Any:
    """Import the class `class_path`, such as "svm.SVC", from `package`."""
    module_name, class_name = class_path.split(".")
    return getattr(import_module(f"{package}.{module_name}"), class_name)
