"""Commands on a completed ensemble study: check, rerun, rebuild the report, and predict."""

from collections.abc import Iterator

from brainvote.pipeline import paths
from cohort import update_config
from processes import measure_brainvote, measure_snakemake
from timing.ensemble import prepare_study
from timing.harness import BenchmarkContext, Comparison
from timing.reading import make_image_baselines


def run_startup_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the commands that run no job."""
    study = prepare_study(context)
    study.ensure_completed()
    for name, command in [("checking the input", "check"), ("a rerun with nothing to do", "run")]:
        usage = measure_brainvote(command, study.directory)
        yield Comparison(name, f"`brainvote {command}`", study.size_label, usage)


def run_report_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time rebuilding the report."""
    study = prepare_study(context)
    study.ensure_completed()
    (study.directory / paths.REPORT).unlink()
    usage = measure_snakemake(study.directory)
    yield Comparison("the report and its figures", "`snakemake`", study.size_label, usage)


def run_predict_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time predicting the study's maps under new IDs. The baselines only read the maps."""
    study, directory = prepare_study(context), context.create_directory("new_subjects")
    study.ensure_completed()
    update_config(study.directory, final_models=True)
    measure_snakemake(study.directory)
    update_config(study.directory, final_models=False)
    for path in study.directory.glob("sub-*.nii.gz"):
        (directory / f"new-{path.name}").symlink_to(path)
    sheet = (study.directory / "participants.tsv").read_text().replace("sub-", "new-sub-")
    sheet_path, model_path = directory / "new.tsv", study.directory / paths.MODEL
    sheet_path.write_text(sheet)
    usage = measure_brainvote(
        "predict", model_path, sheet_path, "--out", directory / "out.tsv", "--cores", 1
    )
    baselines = make_image_baselines(study.directory)
    yield Comparison("predicting", "`brainvote predict`", study.size_label, usage, baselines)
