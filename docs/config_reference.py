"""Regenerate the last section of config.md from the config schema."""

from pathlib import Path

import yaml

from brainvote.validation.inputs import load_config_schema

PAGE_PATH, HEADING = Path(__file__).with_name("config.md"), "## Every key\n"
_HEADER = "\n| key | purpose | values | default |\n| --- | --- | --- | --- |\n"


def _format_yaml(value) -> str:
    """Format `value` as inline YAML in a code span."""
    return "`" + yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1] + "`"


def _format_default(key_schema: dict) -> str:
    """Format the default of a key, or its default for each study or source."""
    cases = key_schema.get("defaultByStudy") or key_schema.get("defaultBySource")
    if cases:
        return ", ".join(f"{_format_yaml(value)} for `{case}`" for case, value in cases.items())
    return (
        _format_yaml(key_schema["default"])
        if key_schema.get("default") not in (None, [], {})
        else ""
    )


def _format_accepted_values(key_schema: dict) -> str:
    """Format the description of a key, adding its enum if the description omits a choice."""
    choices = key_schema.get("enum") or key_schema.get("items", {}).get("enum", [])
    has_unlisted_choice = any(choice not in key_schema["description"] for choice in choices)
    return key_schema["description"] + (
        f" ({', '.join(map(_format_yaml, choices))})" if has_unlisted_choice else ""
    )


def _iter_keys(section: dict, prefix: str = ""):
    """Yield the dotted name and schema of each key, flattening sections that have no title."""
    if prefix == "groups.":
        section, prefix = section["additionalProperties"], "groups.NAME."
    for name, key_schema in section["properties"].items():
        if "properties" in key_schema and "title" not in key_schema:
            yield from _iter_keys(key_schema, f"{prefix}{name}.")
        else:
            yield prefix + name, key_schema


def _format_section(section: dict, title: str, prefix: str = "") -> str:
    """Format `section` as a heading and a table, followed by its subsections."""
    rows, subsections = "", ""
    for name, key_schema in _iter_keys(section, prefix):
        # A section's title is a heading, so it starts with a capital.
        if key_schema["type"] == "object" and key_schema["title"].lstrip("[")[0].isupper():
            subsections += _format_section(key_schema, key_schema["title"], f"{name}.")
        else:
            values, default = _format_accepted_values(key_schema), _format_default(key_schema)
            rows += f"| `{name}` | {key_schema['title']} | {values} | {default} |\n"
    return f"\n### {title}\n{_HEADER}{rows}{subsections}"


def render_page() -> str:
    """Return the text of config.md with an up-to-date key reference."""
    schema = load_config_schema()
    return (
        PAGE_PATH.read_text().partition(HEADING)[0] + HEADING + _format_section(schema, "The study")
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
