"""Deletion of the outputs and work files of removed groups, contrasts and scans."""

import json
import re
from contextlib import suppress
from pathlib import Path

from brainvote.config.loading import list_used_groups
from brainvote.pipeline import paths
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.snakemake_adapter import PendingRun
from brainvote.utils.disk_cache import remove_unused_entries
from brainvote.utils.io import STATE_DIRECTORY, remove_path, write_atomically

_WORK_DIRECTORY = Path(paths.WORK_DIRECTORY)
_LOG_DIRECTORY = Path("logs")
# The scans of the last run that planned all targets.
_SCAN_LIST_PATH = STATE_DIRECTORY / "scans.json"


def remove_stale_files(plan: Plan, run: PendingRun) -> None:
    """Delete `plan.list_stale_outputs`, and the work files of removed groups, contrasts and scans.

    A work file is deleted only if Snakemake recorded it as the output of a brainvote job, and no
    job of `run` has it as an output. So a user's file is never deleted, and no job has to rerun.
    The files of an unused study, protocol, model or balancing are kept until a scan is removed.
    """
    for path in plan.list_stale_outputs():
        remove_path(path)
    scan_stems = set(plan.tbss.scans)
    current_values = _list_wildcard_values(plan) | {"scan": scan_stems}
    # A run with other targets does not show which files are still needed.
    is_complete = run.planned_outputs.issuperset(plan.list_targets())
    has_removed_scans = is_complete and _has_removed_scans(scan_stems)
    unused_stages = {plan.tbss.name, plan.vbm.name} - plan.stages.keys()
    patterns = _compile_work_patterns()

    def is_stale(path: Path) -> bool:
        matches = [match.groupdict() for regex in patterns if (match := regex.fullmatch(str(path)))]
        if matches and all(
            any(
                wildcards[name] not in current_values[name]
                for name in wildcards.keys() & current_values
            )
            for wildcards in matches
        ):
            return True
        # A current scan's images are expensive, so they are kept even while their stage is unused.
        if any("scan" in wildcards for wildcards in matches) or str(path) == paths.TISSUE_PRIORS:
            return False
        return has_removed_scans or path.relative_to(_WORK_DIRECTORY).parts[0] in unused_stages

    for path in sorted(_WORK_DIRECTORY.rglob("*")):
        if str(path) not in run.planned_outputs and is_stale(path):
            _remove_recorded_output(path, run)
    remove_unused_entries()
    if is_complete:
        with write_atomically(_SCAN_LIST_PATH) as temporary_path:
            temporary_path.write_text(json.dumps(sorted(scan_stems)))


def _list_wildcard_values(plan: Plan) -> dict[str, set[str]]:
    """Return the current values of the wildcards that depend on the groups and the contrasts."""
    pipelines = (item for experiment in plan.experiments.values() for item in experiment.pipelines)
    return {
        "group": {*list_used_groups(plan.config), *(item.group_label for item in pipelines)},
        "contrast": set(plan.contrasts),
        # Every other measure is projected from the voxels that FA selects.
        "measure": {"FA", *plan.tbss.measures} if plan.tbss.measures else set(),
    }


def _has_removed_scans(scan_stems: set[str]) -> bool:
    """Return whether the last complete run had a scan outside `scan_stems`; True if unknown."""
    with suppress(OSError, ValueError):
        return not scan_stems.issuperset(json.loads(_SCAN_LIST_PATH.read_bytes()))
    return True


def _compile_work_patterns() -> list[re.Pattern[str]]:
    """Convert each pattern of `paths` under the work directory to a regex with named groups."""

    def format_wildcard(match: re.Match[str]) -> str:
        constraint = "|".join(paths.TABLE_NAMES_BY_STUDY) if match[1] == "study" else "[^/]+"
        return f"(?P<{match[1]}>{constraint})"

    # A pattern may lack the suffix of its files, as `WARP_STEM` does.
    return [
        re.compile(re.sub(r"\\{(\w+)\\}", format_wildcard, re.escape(pattern)) + r"(\.\w+)*")
        for pattern in vars(paths).values()
        if isinstance(pattern, str) and pattern.startswith(paths.WORK_DIRECTORY)
    ]


def _remove_recorded_output(path: Path, run: PendingRun) -> None:
    """If a brainvote job wrote `path`, delete it, its record and its job's logs."""
    record = run.read_record(str(path))
    # The command of every release names the package.
    if not (record and "-m brainvote." in record.command):
        return
    for removed_path in [path, *map(Path, record.log_paths)]:
        remove_path(removed_path)
        with suppress(OSError):
            for parent in removed_path.parents:
                if parent in (_WORK_DIRECTORY, _LOG_DIRECTORY):
                    break
                parent.rmdir()
    run.delete_record(str(path))
