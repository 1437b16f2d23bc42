"""The types in config/settings.py agree with the config schema."""

from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

import pytest

from brainvote.config.loading import STUDY_NAMES, resolve_config
from brainvote.config.settings import Config, GroupSettings
from brainvote.validation.inputs import load_config_schema

SCALAR_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}


def assert_type_matches(annotation, schema, path):
    if annotation is Any:
        return
    if isinstance(schema["type"], list):
        for member, type_name in zip(get_args(annotation), schema["type"], strict=True):
            assert_type_matches(member, schema | {"type": type_name}, path)
    elif "oneOf" in schema:
        assert annotation == GroupSettings, path
    elif is_typeddict(annotation):
        assert_section_matches(annotation, schema, path)
    elif schema["type"] == "object":
        assert (get_origin(annotation), get_args(annotation)[0]) == (dict, str), path
        value_schemas = [*schema.get("properties", {}).values(), schema["additionalProperties"]]
        for value_schema in filter(None, value_schemas):
            assert_type_matches(get_args(annotation)[1], value_schema, f"{path}.*")
    elif schema["type"] == "array":
        assert get_origin(annotation) is list, path
        assert_type_matches(get_args(annotation)[0], schema["items"], f"{path}[]")
    elif get_origin(annotation) is Literal:
        assert list(get_args(annotation)) == schema["enum"], path
    else:
        assert annotation is SCALAR_TYPES[schema["type"]], path


def assert_section_matches(section_type, schema, path):
    assert schema["type"] == "object", path
    properties, required = dict(schema["properties"]), set(schema.get("required", []))
    if path.removeprefix("config.") in STUDY_NAMES:
        # resolve_config fills in these two.
        properties["repeats"] = {"type": "integer"}
        required |= {"groups", "repeats"}
    required |= {key for key in properties if "default" in properties[key]}
    annotations = get_type_hints(section_type)
    assert annotations.keys() == properties.keys(), path
    assert section_type.__required_keys__ == required, path
    for key, annotation in annotations.items():
        assert_type_matches(annotation, properties[key], f"{path}.{key}")


def test_settings_have_the_keys_and_types_of_the_schema():
    assert_type_matches(Config, load_config_schema(), "config")


@pytest.mark.parametrize(
    "change", [{"added": {"type": "string"}}, {"samples": {"type": "integer"}}], ids=["key", "type"]
)
def test_comparison_detects_a_schema_change(change):
    schema = load_config_schema()
    with pytest.raises(AssertionError):
        assert_type_matches(
            Config, schema | {"properties": schema["properties"] | change}, "config"
        )


def test_minimal_config_resolves_to_exactly_the_required_keys(tmp_path):
    path, errors = tmp_path / "config.yaml", []
    path.write_text("samples: a.tsv\ncontrasts: [A, B]\nensemble:\nselection:")
    groups = {"texture": {"texture": "GM"}, "voxels": {"voxels": "GM"}}
    config = resolve_config([path], {"groups": groups}, errors, load_config_schema())
    assert errors == []
    assert config.keys() == Config.__annotations__.keys() - {"covariates"}
    for key, annotation in get_type_hints(Config).items():
        if is_typeddict(annotation):
            assert config[key].keys() == annotation.__required_keys__, key
    assert config["groups"] == {
        "texture": {"texture": "GM", "levels": 32},
        "voxels": {"voxels": "GM", "smoothing": 0},
    }
