"""The declaration of a step, and the JSON encoding of its arguments.

A step is a typed function that one rule runs. Its parameters receive the rule's inputs and outputs
of the same name, and the settings that its `settings` function returns. An input or output without
a parameter is only a dependency.
"""

from __future__ import annotations

import dataclasses
import json
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, EnumType
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    Self,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

if TYPE_CHECKING:
    from brainvote.pipeline.plan import Plan

# Snakemake's wildcards of one job: readable as attributes, and with `**` as a mapping.
Wildcards = Any
# A step's settings by parameter name.
Settings = dict[str, Any]
FunctionT = TypeVar("FunctionT", bound=Callable[..., None])


@dataclass(frozen=True)
class Resources:
    """The memory and time of a job's first attempt: several times the measured values.

    `input_copy_count` is the number of times that the job holds its input files in memory.
    `fitting_minutes` applies per 100 scans and 100 outer folds.
    """

    memory_mb: int = 1000
    input_copy_count: int = 4
    memory_mb_per_100_scans: int = 100
    minutes: int = 5
    minutes_per_100_scans: int = 5
    fitting_minutes: int = 0

    @classmethod
    def from_constants(cls, memory_mb: int, minutes: int, input_copy_count: int = 1) -> Self:
        """Return resources that do not depend on the number of scans."""
        return cls(memory_mb, input_copy_count, 0, minutes, 0)


DEFAULT_RESOURCES = Resources()
# For steps that read every scan's image and may keep its voxels in memory.
COHORT_IMAGE_RESOURCES = Resources(
    memory_mb=2000, input_copy_count=0, memory_mb_per_100_scans=600, minutes_per_100_scans=10
)


@dataclass(frozen=True)
class Step:
    """A step function and its declaration; see `step`."""

    function: Callable[..., None]
    settings: Callable[[Plan, Wildcards], Any] | None
    resources: Resources
    code_roots: Callable[[Plan, Wildcards], Iterable[str]] | None
    tool_version: Callable[[Plan], str] | None
    cached: bool


# The steps of the modules imported so far, by name.
STEPS: dict[str, Step] = {}


def step(
    settings: Callable[[Plan, Wildcards], Any] | None = None,
    *,
    resources: Resources = DEFAULT_RESOURCES,
    code_roots: Callable[[Plan, Wildcards], Iterable[str]] | None = None,
    tool_version: Callable[[Plan], str] | None = None,
    cached: bool = False,
) -> Callable[[FunctionT], FunctionT]:
    """Register the decorated function as the step of its name, and return it unchanged.

    The decorator's arguments are evaluated while Snakemake plans the run, and are not part of the
    step's code hash.

    Parameters
    ----------
    settings
        Returns the arguments that are not the rule's files, as a mapping or a dataclass whose
        keys or fields are parameter names. The job reruns when their values change. Mappings at
        any depth reach the step sorted by key; use a sequence where order matters.
    resources
        Memory and time for a cluster's scheduler.
    code_roots
        Returns the full names of the modules that the step imports dynamically. They are added to
        its code hash.
    tool_version
        Returns the version of the external program that the step runs.
    cached
        Whether `--cache` shares the job's outputs between studies.
    """

    def register_step(function: FunctionT) -> FunctionT:
        name = function.__name__
        if name in STEPS and STEPS[name].function.__module__ != function.__module__:
            raise ValueError(
                f"Step {name} is already defined in {STEPS[name].function.__module__}."
            )
        STEPS[name] = Step(function, settings, resources, code_roots, tool_version, cached)
        return function

    return register_step


@dataclass(frozen=True)
class FileParameter:
    """A setting that locates the user's files. The step receives `value`; `digest` decides reruns.

    The user's files are not rule inputs, because Snakemake would rerun a job whose input was
    moved, and would not rerun one whose input was replaced by an older file.
    """

    value: Any
    digest: str
    files: Iterable[Path | str] = ()

    @classmethod
    def from_path(cls, path: Path | str, digest: str) -> Self:
        """Return the parameter for a single file."""
        return cls(str(path), digest, [path])


@dataclass(frozen=True)
class EncodedSettings:
    """A job's settings as JSON.

    Each `FileParameter` appears as its value in `arguments` and as its digest in `fingerprint`.
    `user_files` lists the files of all of them.
    """

    arguments: str
    fingerprint: str
    user_files: list[str]


def encode_settings(settings: Any) -> EncodedSettings:
    """Encode a mapping or dataclass of settings, which may nest dataclasses, tuples and paths."""
    file_parameters: list[FileParameter] = []

    def encode_as_value(value: Any) -> Any:
        if isinstance(value, FileParameter):
            file_parameters.append(value)
            return value.value
        return _encode_object(value)

    def encode_as_digest(value: Any) -> Any:
        return value.digest if isinstance(value, FileParameter) else _encode_object(value)

    arguments = fingerprint = json.dumps(settings, sort_keys=True, default=encode_as_value)
    if file_parameters:
        fingerprint = json.dumps(settings, sort_keys=True, default=encode_as_digest)
    user_files = [str(path) for parameter in file_parameters for path in parameter.files]
    return EncodedSettings(arguments, fingerprint, user_files)


def _encode_object(value: Any) -> Any:
    """Convert an object that `json` cannot encode to one that it can."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: getattr(value, field.name) for field in fields if field.init}
    raise TypeError(f"A step setting cannot have the type {type(value).__name__}.")


def decode_arguments(
    function: Callable[..., None], settings: Mapping[str, Any], files: Mapping[str, list[str]]
) -> dict[str, Any]:
    """Convert a job's JSON values to the annotated types of `function`'s parameters.

    Parameters
    ----------
    function
        The step. The names in its annotations must be defined in its module at run time.
    settings
        Parsed JSON by parameter name.
    files
        The paths of each named input and output. A `Path` parameter takes exactly one path, and a
        `Path | None` parameter at most one. Names that are not parameters are ignored.
    """
    annotations = get_type_hints(function)
    values = dict(settings)
    for name, paths in files.items():
        if name in settings:
            raise TypeError(f"{function.__name__}: {name} is both a file and a setting.")
        if name in annotations:
            is_scalar = annotations[name] in (Path, Path | None) and len(paths) <= 1
            values[name] = next(iter(paths), None) if is_scalar else paths
    arguments = {}
    for name, value in values.items():
        if name not in annotations:
            raise TypeError(f"{function.__name__} has no parameter {name}.")
        try:
            arguments[name] = _decode_value(value, annotations[name])
        except TypeError as error:
            raise TypeError(f"{function.__name__}, parameter {name}: {error}") from None
    return arguments


def _decode_value(value: Any, annotation: Any) -> Any:
    """Convert parsed JSON to the type `annotation`, or raise `TypeError`."""
    origin, parameters = get_origin(annotation) or annotation, get_args(annotation)
    if annotation is Any or (origin is Literal and value in parameters):
        return value
    if origin in (Union, UnionType):
        for member in parameters:
            with suppress(TypeError):
                return _decode_value(value, member)
    elif isinstance(value, list):
        if origin in (list, abc.Sequence) or (origin is tuple and ... in parameters):
            items = [_decode_value(item, parameters[0]) for item in value]
            return tuple(items) if origin is tuple else items
        if origin is tuple and len(parameters) == len(value):
            return tuple(map(_decode_value, value, parameters))
        if hasattr(origin, "_fields") and len(origin._fields) == len(value):
            return origin(*map(_decode_value, value, get_type_hints(origin).values()))
    elif isinstance(value, dict):
        if origin in (dict, abc.Mapping):
            key_type, item_type = parameters
            return {key_type(key): _decode_value(item, item_type) for key, item in value.items()}
        if dataclasses.is_dataclass(origin) or is_typeddict(origin):
            field_types = get_type_hints(origin)
            if value.keys() <= field_types.keys():
                fields = {key: _decode_value(item, field_types[key]) for key, item in value.items()}
                return annotation(**fields)
    elif origin is Path and isinstance(value, str):
        return Path(value)
    elif origin in (NoneType, bool, int, float, str):
        if isinstance(value, int | float if origin is float else origin):
            return value
    elif isinstance(origin, EnumType):
        with suppress(ValueError):
            return origin(value)
    raise TypeError(f"expected {annotation}, got {value!r:.200}.")
