"""Atomic file output, file names and file signatures."""

import csv
import dataclasses
import hashlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from urllib.parse import quote

import numpy as np

from brainvote.utils.errors import WriteError
from brainvote.utils.serialization import RecordSchema

# The state that brainvote keeps between processes, relative to the study directory.
STATE_DIRECTORY = Path(".snakemake/brainvote")
# A file name is limited to 255 bytes, and may contain both an id and a visit.
_MAX_FILE_NAME_BYTES = 100
_ANALYZE_NAME_PATTERN = re.compile(r"(.*)\.(hdr|img|HDR|IMG)(\.gz)?")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Raises
    ------
    WriteError
        If writing fails. An `OSError` about an unrelated file propagates unchanged.
    """
    # A random token, because process ids are not unique across cluster nodes.
    temporary_path = path.with_name(f".partial-{secrets.token_hex(8)}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        error_paths = {str(name) for name in (error.filename, error.filename2) if name}
        if isinstance(error, WriteError) or (
            error_paths
            and error_paths.isdisjoint(map(str, (temporary_path, *temporary_path.parents)))
        ):
            raise
        raise WriteError(
            f"{path} cannot be written: {error.strerror or error}. Free disk space or grant write "
            "permission, then run again; completed outputs are kept."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def remove_path(path: Path) -> None:
    """Delete the file, link or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def save_array(path: Path, array: Any) -> None:
    """Write `array` to the `.npy` file `path`, atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        # Given a real file object, NumPy bypasses Python's I/O and can miss a full disk.
        np.save(SimpleNamespace(write=file.write), array)


def write_tsv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write `header` and `rows` to the TSV file `path`, atomically. NaN becomes an empty cell."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(header)
        writer.writerows([cell if cell == cell else "" for cell in row] for row in rows)


def encode_file_name(text: str) -> str:
    """Encode user-supplied `text` as a unique file name of bounded length."""
    name = re.sub(r"^\.|[^\w.+-]", lambda match: quote(match[0], safe="").replace(".", "%2E"), text)
    if len(name.encode()) <= _MAX_FILE_NAME_BYTES:
        return name
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{name.encode()[: _MAX_FILE_NAME_BYTES - 17].decode(errors='ignore')}+{digest}"


@dataclasses.dataclass(frozen=True)
class ArrayRecord:
    """Base class for dataclasses of arrays that jobs exchange as `.npz` files."""

    @classmethod
    def get_stored_names(cls) -> tuple[str, ...]:
        """Return each field's key in the file. Override it if the file outlives a release."""
        return tuple(field.name for field in dataclasses.fields(cls))

    def save(self, path: Path, **extra_arrays: Any) -> None:
        """Write the fields, and `extra_arrays`, which `load` ignores, to the archive `path`."""
        arrays = RecordSchema(type(self), self.get_stored_names()).encode(self)
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **arrays, **extra_arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a record from the archive `path`."""
        schema = RecordSchema(cls, cls.get_stored_names())
        with np.load(path, allow_pickle=False) as archive:
            return schema.decode({name: archive[name] for name in schema.stored_names})


def list_image_files(path: Path) -> list[Path]:
    """List the existing files among `path` and, for an Analyze image, its .hdr, .img and .mat."""
    paths = [path]
    if match := _ANALYZE_NAME_PATTERN.fullmatch(path.name):
        stem, suffix, compression = match.groups("")
        suffixes = ("HDR", "IMG", "MAT") if suffix.isupper() else ("hdr", "img", "mat")
        paths = [path.with_name(f"{stem}.{suffix}{compression}") for suffix in suffixes]
    return list(filter(Path.exists, paths))


def get_file_signature(file: str | Path, *, include_ctime: bool = False) -> str:
    """Return a string that changes when a file is modified, without reading the file.

    Parameters
    ----------
    file
        The signature covers the size and modification time of each of its `list_image_files`.
    include_ctime
        Also cover the status change time. This detects a replacement of equal size and
        modification time, but also a mere change of permissions.
    """
    return str(
        [
            (status.st_size, status.st_mtime_ns, *([status.st_ctime_ns] if include_ctime else []))
            for status in map(Path.stat, list_image_files(Path(file)))
        ]
    )
