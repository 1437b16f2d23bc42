"""`brainvote predict`: load the model, check the input, run the jobs and write the tables."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from contextlib import chdir, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from brainvote.bundle import RULE_DIRECTORY
from brainvote.cli.launcher import count_pending_jobs, launch_snakemake, resolve_profiles
from brainvote.inference.model_file import ModelFile
from brainvote.inference.new_subjects import PredictionRequest
from brainvote.inference.output import PredictionOutputs
from brainvote.pipeline import paths
from brainvote.pipeline.prediction import check_prediction_inputs
from brainvote.pipeline.snakemake_adapter import parse_command_line
from brainvote.utils.errors import InputError, format_list
from brainvote.validation.snapshot import save_study


def run_prediction(parser: ArgumentParser, options: Namespace) -> int:
    """Execute `brainvote predict` with the parsed `options`, and return the exit status."""
    study_path, flags = options.study.absolute(), options.flags
    study_directory = study_path if study_path.is_dir() else None
    sheet_path = options.sheet.absolute()
    sources_path = options.sources and options.sources.absolute()
    outputs = PredictionOutputs(options.out.absolute())
    is_dry_run = _is_dry_run(parser, flags)
    input_paths = filter(None, [study_path, sheet_path, sources_path])
    errors = [f"{path} does not exist." for path in input_paths if not path.exists()]
    errors += outputs.check_output_paths(sheet_path, study_directory)
    if errors:
        raise InputError(*errors)

    model_path = study_directory / paths.MODEL if study_directory else study_path
    if not model_path.exists():
        exit_status = _train_final_models(parser, study_path, flags)
        if exit_status or not model_path.exists():
            return exit_status
    model = ModelFile.load(model_path)

    # Only imaging needs jobs, and only their outputs are worth keeping.
    needs_jobs = bool(model.reference_files)
    with nullcontext(outputs.work_directory) if needs_jobs else TemporaryDirectory() as directory:
        work_directory = Path(directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        with chdir(work_directory):
            request = PredictionRequest(sheet_path, study_directory, sources_path)
            inputs = check_prediction_inputs(model, request)
            if needs_jobs:
                save_study(inputs.study)
        for name, source_path in inputs.get_source_paths().items():
            print(f"Reading {name} from {source_path}")
        for note in inputs.study.tbss.orientation_notes + inputs.study.vbm.orientation_notes:
            print(f"Warning: {note}", file=sys.stderr)
        if needs_jobs:
            snakefile_flag = f"--snakefile={RULE_DIRECTORY / 'predict.smk'}"
            result = launch_snakemake(parser, work_directory, [snakefile_flag, *flags])
            if not result.is_complete:
                return result.exit_status
        elif is_dry_run:
            print("No problems found.")
            return 0
        with chdir(work_directory):
            batch = inputs.load_batch()

    data_overlap = inputs.find_overlap_by_data(batch)
    id_overlap = inputs.find_overlap_by_id(study_directory)
    _warn_training_overlap(data_overlap, "data")
    hint = f" If they are different subjects, give {model_path} as the study."
    _warn_training_overlap(id_overlap - data_overlap, "ids", hint)
    print(*outputs.write(model, batch, data_overlap | id_overlap), sep="\n")
    return 0


def _is_dry_run(parser: ArgumentParser, flags: list[str]) -> bool:
    """Validate Snakemake's `flags`, even if no job will run, and return whether they set -n."""
    if not flags:
        return False
    command_line = parse_command_line(resolve_profiles(parser, flags))
    if command_line.overrides_workflow:
        parser.error("the model fixes the config and the workflow. Give paths with --sources.")
    return command_line.is_dry_run


def _train_final_models(parser: ArgumentParser, study_directory: Path, flags: list[str]) -> int:
    """Add the model file to a study's results, unless that would recompute existing results."""
    model_flags = ["--config", "final_models=true"]
    winners_path = paths.get_table_path("winners")
    has_results = (study_directory / winners_path).exists()
    if has_results and count_pending_jobs(parser, study_directory, winners_path, flags):
        command = shlex.join(["brainvote", "run", str(study_directory), *model_flags])
        raise InputError(
            f"{study_directory} has no model yet, and its results do not match its config and "
            f"data, so training one would change them. To do so, run: {command}"
        )
    print(f"{study_directory} has no model yet. Running the study to train one.", flush=True)
    return launch_snakemake(parser, study_directory, [*flags, *model_flags]).exit_status


def _warn_training_overlap(subject_ids: set[str], evidence: str, hint: str = "") -> None:
    if subject_ids:
        print(
            f"Warning: by their {evidence}, these subjects were in the training cohort, so their "
            "predictions are optimistically biased and are excluded from validation: "
            f"{format_list(sorted(subject_ids))}.{hint}",
            file=sys.stderr,
        )
