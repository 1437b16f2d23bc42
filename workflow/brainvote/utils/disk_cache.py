"""An on-disk cache of values derived from files, so that the input check reads each file once."""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from zipfile import BadZipFile

import numpy as np

from brainvote.utils.io import STATE_DIRECTORY, ArrayRecord, get_file_signature
from brainvote.utils.typing import StrArray

RecordT = TypeVar("RecordT", bound=ArrayRecord)

_ENTRY_NAME_PATTERN = re.compile(r"(?:(?P<record_type>\w+)-)?[0-9a-f]{64}\.npz")
# The entries that this process has read or written.
_used_entry_paths: set[Path] = set()


def load_or_compute(
    record_type: type[RecordT],
    files: Sequence[Path],
    key: str,
    compute: Callable[[], RecordT],
    namespace: str = "",
) -> RecordT:
    """Return the cached result of `compute`, calling it if the cache entry is absent or stale.

    Parameters
    ----------
    record_type
        Class of the result.
    files
        Files that `compute` reads. A change to any of them invalidates the entry.
    key
        Everything else that the result depends on. A change to it invalidates the entry.
    compute
        Computes the result.
    namespace
        The cache has one entry for each combination of `record_type`, `files` and `namespace`.
    """
    signature = "".join(get_file_signature(file, include_ctime=True) for file in files) + key
    entry_name = hashlib.sha256(b"\0".join([namespace.encode(), *map(bytes, files)])).hexdigest()
    entry_path = STATE_DIRECTORY / f"{record_type.__name__}-{entry_name}.npz"
    _used_entry_paths.add(entry_path)
    with suppress(OSError, EOFError, BadZipFile), np.load(entry_path) as archive:
        if str(archive["stamp"]) == signature:
            return record_type.load(entry_path)
    record = compute()
    record.save(entry_path, stamp=signature)
    return record


@dataclass(frozen=True)
class DigestRecord(ArrayRecord):
    """A hexadecimal digest, as a 0-d array."""

    digest: StrArray


def remove_unused_entries() -> None:
    """Delete the entries that this process has not used, which may hold a removed scan's voxels.

    Digests are kept: they hold no data, and jobs compute some that the input check does not.
    """
    for path in set(STATE_DIRECTORY.glob("*.npz")) - _used_entry_paths:
        match = _ENTRY_NAME_PATTERN.fullmatch(path.name)
        if match and match["record_type"] != DigestRecord.__name__:
            path.unlink(missing_ok=True)


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 of the file `path`, cached until the file changes."""

    def compute_record() -> DigestRecord:
        return DigestRecord(np.array(_hash_file(path).hex()))

    return str(load_or_compute(DigestRecord, [path], "", compute_record, "checksum").digest)


def compute_files_digest(files: Sequence[Path]) -> str:
    """Return one digest of the contents of `files`, in order, cached until any of them changes."""

    def compute_record() -> DigestRecord:
        return DigestRecord(np.array(hashlib.sha256(b"".join(map(_hash_file, files))).hexdigest()))

    return str(load_or_compute(DigestRecord, files, "", compute_record, "bytes").digest)


def _hash_file(path: Path) -> bytes:
    """Return the SHA-256 of the contents of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
