"""The output cache, which shares a job's outputs between studies.

Snakemake's own cache is not used. Its key ignores the order of inputs and differs between local
and cluster runs, and it replaces outputs with links to world-writable files.
"""

import hashlib
import json
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile, ZipFile

from brainvote.utils.disk_cache import compute_files_digest
from brainvote.utils.io import write_atomically


@dataclass(frozen=True)
class CacheEntry:
    """One job's outputs in one ZIP archive, so that deletion is atomic and corruption shows."""

    path: Path
    outputs: Sequence[Path]

    @classmethod
    def from_job(
        cls, directory: Path, keys: Sequence[str], inputs: Sequence[Path], outputs: Sequence[Path]
    ) -> Self:
        """Locate a job's entry, which need not exist.

        Parameters
        ----------
        directory
            The cache directory.
        keys
            Everything that determines the outputs, other than the contents of `inputs`.
        inputs, outputs
            The job's files or flat directories, in the rule's order.
        """
        digests = [compute_files_digest(_list_files(path)) for path in inputs]
        key = hashlib.sha256(json.dumps([keys, digests, len(outputs)]).encode()).hexdigest()
        return cls(directory / f"{key}.zip", outputs)

    def fetch(self) -> bool:
        """Extract the outputs. Return False and leave none if the entry is missing or corrupt."""
        extracted_paths = []
        try:
            with ZipFile(self.path) as archive:
                for name in archive.namelist():
                    extracted_paths.append(self._get_output_path(name))
                    with (
                        archive.open(name) as source,
                        write_atomically(extracted_paths[-1]) as temporary_path,
                        temporary_path.open("wb") as destination,
                    ):
                        shutil.copyfileobj(source, destination)
        except (OSError, BadZipFile):
            for path in extracted_paths:
                path.unlink(missing_ok=True)
            return False
        print(f"Restored from the cache: {self.path}", file=sys.stderr)
        return True

    def store(self) -> None:
        """Archive the outputs. A full or read-only cache is reported and does not fail the job."""
        temporary_path = self.path.with_name(f".partial-{uuid.uuid4().hex}")
        try:
            with ZipFile(temporary_path, "w", strict_timestamps=False) as archive:
                for name, path in self._iter_members():
                    archive.write(path, name)
            temporary_path.replace(self.path)
        except OSError as error:
            print(f"Not stored in the cache: {error}", file=sys.stderr)
        finally:
            if temporary_path.exists():
                temporary_path.unlink()

    def _iter_members(self) -> Iterator[tuple[str, Path]]:
        """Yield the member name and the path of each output file."""
        for index, output in enumerate(self.outputs):
            for path in _list_files(output):
                yield (str(index) if path == output else f"{index}/{path.name}"), path

    def _get_output_path(self, member: str) -> Path:
        index, _, name = member.partition("/")
        if not index.isdecimal() or int(index) >= len(self.outputs) or "/" in name or name == "..":
            raise BadZipFile(f"Archive member {member} is not an output of this job.")
        return self.outputs[int(index)] / name


def _list_files(path: Path) -> list[Path]:
    """List a file, or a flat directory's files without Snakemake's hidden timestamp file."""
    return sorted(path.glob("[!.]*")) if path.is_dir() else [path]
