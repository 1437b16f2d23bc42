"""Time FSL's commands, as a baseline."""

import os
from pathlib import Path

from processes import measure_command
from timing.harness import BenchmarkContext


def time_fsl_commands(
    context: BenchmarkContext, directory: Path, commands: list[str]
) -> list[float]:
    """Run `commands` in `directory`, and return the CPU seconds of each."""
    fsl_directory = context.get_path("fsl")
    environment = os.environ | {"FSLDIR": str(fsl_directory), "FSLOUTPUTTYPE": "NIFTI_GZ"}
    return [
        measure_command(
            fsl_directory / "bin" / program, *arguments, cwd=directory, env=environment
        ).cpu_seconds
        for program, *arguments in map(str.split, commands)
    ]
