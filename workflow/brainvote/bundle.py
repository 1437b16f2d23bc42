"""Paths of the bundled workflow files, in a checkout or an installed wheel."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
BUNDLE_DIRECTORY = (
    PACKAGE_DIRECTORY / "_bundle"
    if (PACKAGE_DIRECTORY / "_bundle").is_dir()
    else PACKAGE_DIRECTORY.parents[1]
)
SNAKEFILE = BUNDLE_DIRECTORY / "Snakefile"
SCHEMA_DIRECTORY = BUNDLE_DIRECTORY / "workflow" / "schemas"
PROFILE_DIRECTORY = BUNDLE_DIRECTORY / "workflow" / "profiles"
RULE_DIRECTORY = BUNDLE_DIRECTORY / "workflow" / "rules"
ENVIRONMENT_DIRECTORY = BUNDLE_DIRECTORY / "envs"
