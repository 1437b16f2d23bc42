"""Discovery and validation of an SPM installation without running it, and its Octave patch."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from shutil import which
from typing import Any
from zipfile import BadZipFile, ZipFile

from brainvote.utils.errors import InputError, JobError, format_list

DARTEL_SOURCE_PATH = Path("toolbox", "DARTEL", "spm_dartel_template.m")
_NU_CONCATENATION_PATTERN = re.compile(rb"^[ \t]*NU\s*=\s*cat\(2,\s*([^;\n]+)\);", re.MULTILINE)
_NU_INDEXING_PATTERN = re.compile(rb"\bNU\((\w+)\)")
_NU_REFERENCE_PATTERN = re.compile(rb"\bNU\b")

SpmSettings = Mapping[str, Any]

DARTEL_TEMPLATE_FILENAMES = tuple(f"Template_{stage}.nii" for stage in range(1, 7))
REQUIRED_SPM_FILES = ("spm.m", "spm_jobman.m", "tpm/TPM.nii", str(DARTEL_SOURCE_PATH))
# SPM ships MEX files for MATLAB only. These represent two of the directories to be compiled.
REQUIRED_OCTAVE_FILES = ("spm_diffeo.mex", "@file_array/private/file2mat.mex")
_VERSION_PATTERN = re.compile(r"^% Version (\S+) \((SPM\w+)\)", re.MULTILINE)
_UNKNOWN_VERSION = "SPM of unknown version"
_BUILTIN_ENGINE_HINT = "Alternatively, set `vbm: {engine: builtin}`, which does not require SPM."


def resolve_spm_path(settings: SpmSettings, key: str) -> Path:
    """Return `settings[key]` as an absolute path, since SPM runs in another directory."""
    return Path(settings[key]).expanduser().absolute()


def find_spm_executable(settings: SpmSettings) -> Path | None:
    """Return the absolute path of the executable that starts SPM, or None if there is none."""
    is_standalone = settings["runner"] == "standalone"
    executable = which(
        resolve_spm_path(settings, "path") if is_standalone else _get_interpreter_path(settings)
    )
    return Path(executable).absolute() if executable else None


def check_spm_installation(settings: SpmSettings) -> str:
    """Validate the SPM installation, raising one `InputError` with all errors.

    Parameters
    ----------
    settings
        The `vbm.spm` section of the config.

    Returns
    -------
    str
        Installed version, such as "SPM12 r7771".
    """
    iter_errors = (
        _iter_standalone_errors if settings["runner"] == "standalone" else _iter_source_errors
    )
    if errors := [*iter_errors(settings), *_iter_template_errors(settings)]:
        raise InputError(*(f"{error} {_BUILTIN_ENGINE_HINT}" for error in errors))
    return _read_spm_version(settings)


def patch_dartel_for_octave(spm_directory: Path) -> bytes:
    """Return the source of `DARTEL_SOURCE_PATH`, patched so that Octave can create templates.

    The original concatenates its flow fields into an object array, which Octave cannot assign into.
    The patched source uses a cell array; the arithmetic is unchanged.

    Parameters
    ----------
    spm_directory
        Root of the SPM installation, which is not modified.
    """
    path = spm_directory / DARTEL_SOURCE_PATH
    source = path.read_bytes()
    patched, concatenation_count = _NU_CONCATENATION_PATTERN.subn(rb"NU = {\1};", source)
    patched, indexing_count = _NU_INDEXING_PATTERN.subn(rb"NU{\1}", patched)
    if (
        concatenation_count != 1
        or not indexing_count
        or concatenation_count + indexing_count != len(_NU_REFERENCE_PATTERN.findall(source))
    ):
        raise JobError(
            f"Octave cannot create DARTEL templates with this SPM: {path} does not contain the "
            "statements that brainvote patches. Use SPM12 r7771, or set `vbm.spm.templates` to "
            "existing templates."
        )
    return patched


def _get_interpreter_path(settings: SpmSettings) -> Path:
    """Return the configured path or command name of MATLAB or Octave."""
    return Path(settings.get("program") or settings["runner"]).expanduser()


def _iter_source_errors(settings: SpmSettings) -> Iterator[str]:
    """Yield the errors of a source installation that runs under MATLAB or Octave."""
    if not find_spm_executable(settings):
        yield (
            f"`vbm.spm.runner` is {settings['runner']}, but the executable "
            f"{_get_interpreter_path(settings)} was not found. Add it to PATH, or set "
            "`vbm.spm.program` to its path."
        )
    if not settings.get("path"):
        yield "`vbm.spm.path` is not set. Set it to the SPM directory."
        return
    spm_directory = resolve_spm_path(settings, "path")
    if missing_files := _format_missing_files(spm_directory, REQUIRED_SPM_FILES):
        yield (
            f"{spm_directory} is missing {missing_files}. "
            "Set `vbm.spm.path` to the SPM12 directory."
        )
    elif settings["runner"] == "octave":
        if missing_files := _format_missing_files(spm_directory, REQUIRED_OCTAVE_FILES):
            yield (
                f"SPM is not compiled for Octave: {spm_directory} is missing {missing_files}. "
                "In its src directory, run `make PLATFORM=octave` "
                "and `make PLATFORM=octave install`."
            )
        if not settings.get("templates"):
            try:
                patch_dartel_for_octave(spm_directory)
            except JobError as error:
                yield str(error)


def _iter_standalone_errors(settings: SpmSettings) -> Iterator[str]:
    """Yield the errors of a standalone installation."""
    if not (settings.get("path") and find_spm_executable(settings)):
        yield (
            f"`vbm.spm.path` ({settings.get('path') or 'not set'}) is not an executable file. "
            "Set it to run_spm12.sh of standalone SPM."
        )
    if not (settings.get("runtime") and resolve_spm_path(settings, "runtime").is_dir()):
        yield (
            f"`vbm.spm.runtime` ({settings.get('runtime') or 'not set'}) is not a directory. "
            "Set it to the MATLAB Runtime directory."
        )


def _iter_template_errors(settings: SpmSettings) -> Iterator[str]:
    """Yield an error if `vbm.spm.templates` is set and lacks a template file."""
    if settings.get("templates"):
        template_directory = resolve_spm_path(settings, "templates")
        if missing_files := _format_missing_files(template_directory, DARTEL_TEMPLATE_FILENAMES):
            yield (
                f"{template_directory} is missing {missing_files}. Correct `vbm.spm.templates`, "
                "or remove it to create templates from the cohort."
            )


def _format_missing_files(directory: Path, filenames: tuple[str, ...]) -> str:
    """Format the `filenames` that are not readable in `directory`; empty if all are."""
    return format_list(name for name in filenames if not os.access(directory / name, os.R_OK))


def _read_spm_version(settings: SpmSettings) -> str:
    """Read the SPM version from files that running SPM does not create or change."""
    path = resolve_spm_path(settings, "path")
    if settings["runner"] == "standalone":
        return _read_standalone_version(path.resolve().parent)
    with suppress(OSError):
        return _parse_version((path / "Contents.m").read_bytes()) or _UNKNOWN_VERSION
    return _UNKNOWN_VERSION


def _read_standalone_version(directory: Path) -> str:
    """Read the version from the CTF archive, not from the copy that the first launch extracts."""
    for archive_path in sorted(directory.glob("spm*.ctf")):
        with (
            suppress(OSError, BadZipFile, RuntimeError, zlib.error),
            ZipFile(archive_path) as archive,
        ):
            names = (name for name in archive.namelist() if name.endswith("Contents.txt"))
            # A toolbox's Contents.txt is nested deeper than SPM's own.
            for name in sorted(names, key=lambda name: name.count("/")):
                if version := _parse_version(archive.read(name)):
                    return version
        from brainvote.utils.disk_cache import compute_file_checksum  # Loads NumPy.

        # The checksum still distinguishes two releases, so that an upgrade reruns SPM's jobs.
        with suppress(OSError):
            checksum = compute_file_checksum(archive_path)
            return f"{archive_path.stem.upper()} standalone (SHA-256 {checksum[:12]})"
    return _UNKNOWN_VERSION


def _parse_version(contents: bytes) -> str | None:
    """Return the version in the text of SPM's Contents file, such as "SPM12 r7771"."""
    if not (match := _VERSION_PATTERN.search(contents.decode("latin-1"))):
        return None
    release, name = match.groups()
    return f"{name} {'r' * release.isdigit()}{release}"
