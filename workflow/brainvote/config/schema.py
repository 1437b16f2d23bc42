"""Coercion and validation of settings against a JSON schema, with readable error messages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import isfinite
from typing import Any

import yaml
from jsonschema import Draft202012Validator, ValidationError

from brainvote.bundle import SCHEMA_DIRECTORY
from brainvote.utils.errors import format_list, format_suggestion

Schema = dict[str, Any]
KeyPath = tuple[str | int, ...]

# Names such as + (amyloid status) or +/- (a genotype), which no spreadsheet evaluates.
_SIGNS_PATTERN = re.compile(r"[+/-]+")


@cache
def load_schema(name: str) -> Schema:
    """Return the bundled schema `name`. The result is cached, so do not modify it."""
    return yaml.safe_load((SCHEMA_DIRECTORY / f"{name}.schema.yaml").read_bytes())


def coerce_to_schema(value: Any, schema: Schema) -> Any:
    """Convert `value` to the types and letter case of `schema`, and fill in its defaults.

    A value that cannot be converted is kept, for `iter_schema_errors` to report.
    """
    schema_type = schema.get("type", [])
    type_names = [schema_type] if isinstance(schema_type, str) else schema_type
    if value is None and type_names == ["object"]:
        value = {}
    if isinstance(value, dict):
        return _coerce_mapping(value, schema) if "object" in type_names else value
    if isinstance(value, list):
        if "array" not in type_names:
            return value
        is_flat = value and not any(isinstance(item, list | dict) for item in value)
        items = [value] if is_flat and schema["items"]["type"] == "array" else value
        return [coerce_to_schema(item, schema["items"]) for item in items]
    if value is None:
        return None
    text = str(value).strip()
    if "string" in type_names:
        return text.casefold() if "enum" in schema else text
    if "array" in type_names:
        return coerce_to_schema([text], schema)
    if "boolean" in type_names:
        return yaml.SafeLoader.bool_values.get(text.casefold(), text)
    try:
        number = float(text)
    except ValueError:
        return text
    if not isfinite(number):
        return text
    return int(number) if "integer" in type_names and number.is_integer() else number


def _coerce_mapping(mapping: dict[Any, Any], schema: Schema) -> dict[str, Any]:
    """Coerce a mapping, matching its keys to the schema's in any letter case."""
    properties = schema.get("properties", {})
    spellings = {name.casefold(): name for name in properties}
    coerced: dict[str, Any] = {}
    for raw_key, value in mapping.items():
        key = str(raw_key).strip()
        if spellings.get(key.casefold()) not in coerced:
            key = spellings.get(key.casefold(), key)
        subschema = properties.get(key) or schema.get("additionalProperties")
        value = coerce_to_schema(value, subschema) if subschema else value
        if value is not None or key not in properties:
            coerced[key] = value
    for key, subschema in properties.items():
        if key not in coerced and "default" in subschema:
            coerced[key] = coerce_to_schema(subschema["default"], subschema)
    return coerced


def iter_schema_errors(value: Any, schema: Schema) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and the error message of each violation of `schema` in `value`."""
    for error in Draft202012Validator(schema).iter_errors(value):
        key_path: KeyPath = tuple(error.absolute_path)
        subschema: Any = error.schema
        instance: Any = error.instance
        if error.validator == "additionalProperties":
            for key in instance:
                if key not in subschema["properties"]:
                    hint = format_suggestion(key, subschema["properties"])
                    yield (
                        (*key_path, key),
                        f"{_format_key_path((*key_path, key))} is not a known key. {hint}",
                    )
        elif error.validator == "required":
            for key in subschema["required"]:
                if key not in instance:
                    description = subschema["properties"][key]["description"]
                    yield (
                        (*key_path, key),
                        f"{_format_key_path((*key_path, key))} is missing. Give {description}.",
                    )
        elif error.validator == "dependentRequired":
            for key in instance:
                for dependency in subschema["dependentRequired"].get(key, []):
                    if dependency not in instance:
                        yield (
                            key_path,
                            f"{_format_key_path(key_path)} has `{key}`, so it needs "
                            f"`{dependency}` too.",
                        )
        elif "propertyNames" in error.schema_path:
            yield (
                (*key_path, instance),
                f"{_format_key_path(key_path)} has '{instance}'. Give {subschema['description']}.",
            )
        else:
            yield (
                key_path,
                f"{_format_key_path(key_path)} is {_format_value(instance)}. "
                f"{_format_hint(error, schema)}",
            )


def _format_hint(error: ValidationError, schema: Schema) -> str:
    """Return a sentence that says which values the violated part of `schema` accepts."""
    subschema: Any = error.schema
    if error.validator == "enum":
        return format_suggestion(str(error.instance), subschema["enum"])
    if error.validator == "uniqueItems":
        return "List each value once."
    # List items are described by their list.
    description, nested_schema = schema["description"], schema
    for key in list(error.absolute_schema_path)[:-1]:
        nested_schema = nested_schema.get(str(key), {})
        description = nested_schema.get("description", description)
    return f"Give {subschema.get('description', description)}."


def _format_key_path(key_path: Sequence[str | int]) -> str:
    """Format `key_path` as a dotted config key."""
    keys = [key for key in key_path if isinstance(key, str)]
    return f"{'an item of ' * (len(keys) < len(key_path))}`{'.'.join(keys)}`"


def _format_value(value: Any) -> str:
    """Format `value` for an error message, truncating it."""
    return "empty" if value in (None, "", [], {}) else repr(value)[:200]


def check_name_safety(names: Iterable[str], message_prefix: str) -> list[str]:
    """Check that user-supplied `names` are safe to write to the result tables.

    Returns one error that starts with `message_prefix` if any name violates the sample sheet
    schema's `name` definition, otherwise an empty list.
    """
    name_schema = load_schema("samples")["$defs"]["name"]
    name_pattern = re.compile(name_schema["pattern"])
    unsafe_names = [
        repr(name[: name_schema["maxLength"]])
        for name in names
        if len(name) > name_schema["maxLength"]
        or not (name_pattern.match(name) or _SIGNS_PATTERN.fullmatch(name))
    ]
    return (
        [f"{message_prefix} {format_list(unsafe_names)}. Give {name_schema['description']}."]
        if unsafe_names
        else []
    )
