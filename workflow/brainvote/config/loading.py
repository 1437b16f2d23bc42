"""Config resolution: merging files and overrides, validating them, and filling in defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, cast

from brainvote.config.schema import KeyPath, Schema, coerce_to_schema, iter_schema_errors
from brainvote.config.settings import Config, EnsembleSettings
from brainvote.config.yaml_reader import read_config_file
from brainvote.utils.errors import InputError, format_suggestion

# A config while it is being merged and validated.
_RawConfig = dict[str, Any]
StudyName = Literal["ensemble", "selection"]

CONCATENATION = "concatenation"
STUDY_NAMES: tuple[StudyName, ...] = ("ensemble", "selection")
MAX_GROUP_COUNTS = {"ensemble": 30, "selection": 100}
# Seven groups would give 130 configurations.
MAX_EXHAUSTIVE_GROUP_COUNT = 6
# An error in one of these keys leaves the cohort undefined.
_COHORT_KEYS = {"samples", "columns", "keep", "exclude", "classes", "contrasts"}


def resolve_config(
    files: Sequence[Path], overrides: Mapping[str, Any], errors: list[str], schema: Schema
) -> Config:
    """Merge, validate and complete a study's config.

    Parameters
    ----------
    files
        YAML files, of which later ones take precedence. If empty, config.yaml in the working
        directory.
    overrides
        Settings that take precedence over `files`.
    errors
        Receives a message for each invalid setting. The setting is removed, so that the remaining
        checks can still run.
    schema
        The config's schema, as completed by `validation.inputs.load_config_schema`.

    Returns
    -------
    Config
        Without its invalid settings.

    Raises
    ------
    InputError
        If a file cannot be read, or an invalid setting leaves the cohort undefined.
    """
    files = files or [Path("config.yaml")]
    merged: _RawConfig = {}
    for layer in [*map(read_config_file, files), overrides]:
        merged = _merge_layers(merged, layer)
    config = coerce_to_schema(merged, schema)

    schema_errors = list(iter_schema_errors(config, schema))
    messages = [message for _, message in schema_errors]
    declared_groups = list(config["groups"]) if isinstance(config.get("groups"), dict) else []
    is_fatal = any(key_path[0] in _COHORT_KEYS for key_path, _ in schema_errors)
    enabled_studies = list_enabled_studies(config)
    if not enabled_studies:
        messages.append("no study is enabled. Add `ensemble: {}`, `selection: {}` or both.")
    for key_path, _ in schema_errors:
        _remove_key(config, key_path)
    config = coerce_to_schema(
        {key: {} for key in ("groups", *(enabled_studies or STUDY_NAMES[:1]))} | config, schema
    )
    messages += _check_group_names(declared_groups)
    for study in list_enabled_studies(config):
        messages += _resolve_study_groups(config, study, declared_groups)
    if "ensemble" in config:
        messages += _resolve_configurations(config["ensemble"], declared_groups)
    if config["evaluation"]["permutations"] and "nested" not in config["evaluation"]["protocols"]:
        messages.append("`evaluation.permutations` requires `nested` in `evaluation.protocols`.")
    _normalize_options(config, schema)

    file_names = ", ".join(path.name for path in files)
    errors.extend(f"{file_names}: {message}" for message in messages)
    if is_fatal:
        raise InputError(*errors)
    return cast(Config, config)


def list_enabled_studies(config: Mapping[str, object]) -> list[StudyName]:
    """List the studies that have a section in `config`."""
    return [study for study in STUDY_NAMES if study in config]


def get_section(config: Config, name: str) -> dict[str, Any]:
    """Return the section of a study or imaging stage whose `name` is only known at run time."""
    return cast(_RawConfig, config)[name]


def list_used_groups(config: Config) -> list[str]:
    """List the groups that any enabled study uses, without duplicates."""
    return list(
        dict.fromkeys(
            name for study in list_enabled_studies(config) for name in config[study]["groups"]
        )
    )


def _merge_layers(base: Any, layer: Any) -> Any:
    """Merge mappings recursively; any other value in `layer` replaces that in `base`."""
    if isinstance(base, Mapping) and isinstance(layer, Mapping):
        return {
            **base,
            **{key: _merge_layers(base.get(key), value) for key, value in layer.items()},
        }
    return layer


def _remove_key(config: _RawConfig, key_path: KeyPath) -> None:
    """Remove the setting at `key_path`: the whole list for an item, the whole group for its key."""
    keys = [key for key in key_path if isinstance(key, str)]
    *parents, last_key = key_path[:2] if key_path[0] == "groups" else keys
    section: Any = config
    for key in parents:
        section = section.get(key, {})
    section.pop(last_key, None)


def _check_group_names(declared_groups: list[str]) -> list[str]:
    """Return errors for group names that are ambiguous or reserved."""
    errors = []
    folded_names = {name.casefold() for name in declared_groups}
    if len(folded_names) < len(declared_groups):
        errors.append("two names in `groups` differ only in letter case. Rename one.")
    if CONCATENATION in folded_names:
        errors.append(
            f"the name '{CONCATENATION}' is reserved for the concatenation of all groups. "
            "Rename that group."
        )
    return errors


def _resolve_study_groups(config: _RawConfig, study: str, declared_groups: list[str]) -> list[str]:
    """Set the groups of `study` to their declared spellings, and return the errors."""
    spellings = {name.casefold(): name for name in declared_groups}
    names = [
        spellings.get(name.casefold(), name)
        for name in config[study].get("groups", declared_groups)
    ]
    errors = [
        f"`{study}.groups` names '{name}', which is not in `groups`. "
        f"{format_suggestion(name, declared_groups)}"
        for name in names
        if name not in declared_groups
    ]
    if len(set(names)) < len(names):
        errors.append(f"`{study}.groups` names a group twice. List each once.")
    if len(names) > MAX_GROUP_COUNTS[study]:
        errors.append(
            f"the {study} study has {len(names)} groups and the limit is "
            f"{MAX_GROUP_COUNTS[study]}. List fewer in `{study}.groups`."
        )
    config[study]["groups"] = [name for name in dict.fromkeys(names) if name in config["groups"]]
    return errors


def _resolve_configurations(ensemble: EnsembleSettings, declared_groups: list[str]) -> list[str]:
    """Set the members of each configuration to their declared spellings, and return the errors."""
    groups = ensemble["groups"]
    if "configurations" not in ensemble:
        message = (
            f"the ensemble has {len(groups)} groups, and all subsets are evaluated only for up to "
            f"{MAX_EXHAUSTIVE_GROUP_COUNT}. List the subsets in `ensemble.configurations`, such as "
            f"[[{', '.join(groups[:2])}]], or list fewer `ensemble.groups`."
        )
        return [message] if len(groups) > MAX_EXHAUSTIVE_GROUP_COUNT else []
    spellings = {name.casefold(): name for name in declared_groups}
    configurations = ensemble["configurations"] = [
        [spellings.get(name.casefold(), name) for name in members]
        for members in ensemble["configurations"]
    ]
    return [
        f"`ensemble.configurations` names '{name}', which is not among the ensemble's groups. "
        + format_suggestion(name, groups)
        for members in configurations
        for name in members
        if name not in groups
    ]


def _normalize_options(config: _RawConfig, schema: dict[str, Any]) -> None:
    """Fill in the defaults that depend on a study or source, and sort unordered lists."""
    sections = schema["properties"]
    repeats = sections["evaluation"]["properties"]["repeats"]["defaultByStudy"]
    for study in list_enabled_studies(config):
        config[study]["repeats"] = config["evaluation"].get("repeats", repeats[study])
        key = "models" if study == "ensemble" else "methods"
        config[study][key].sort(key=sections[study]["properties"][key]["items"]["enum"].index)
    if "selection" in config:
        config["selection"]["groups"].sort(key=str.casefold)
        config["selection"]["k"].sort()
    config["evaluation"]["protocols"].sort()
    for key, key_schema in sections["groups"]["additionalProperties"]["properties"].items():
        for source_key, default in key_schema.get("defaultBySource", {}).items():
            for source in config["groups"].values():
                if source_key in source:
                    source.setdefault(key, default)
