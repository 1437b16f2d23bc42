"""The user's cache directory, with a substitute for a read-only home directory."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp

_SUBSTITUTE_PREFIX = "brainvote-cache-"


def get_cache_home() -> Path:
    """Return a writable directory for caches, creating it if necessary.

    That is XDG_CACHE_HOME or ~/.cache, or else a private directory among the temporary files.
    """
    # `expanduser` raises RuntimeError for a user without a home directory, as in a container.
    with suppress(RuntimeError):
        directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
        if _prepare_directory(directory):
            return directory
    directory = Path(gettempdir(), f"{_SUBSTITUTE_PREFIX}{os.getuid()}")
    return directory if _prepare_directory(directory) else Path(mkdtemp(prefix=_SUBSTITUTE_PREFIX))


def export_cache_home() -> None:
    """Point Snakemake, and the libraries of the jobs that it starts, at `get_cache_home`."""
    directory = get_cache_home()
    os.environ["XDG_CACHE_HOME"] = str(directory)
    # Matplotlib also needs a writable directory for its settings, by default in the home directory.
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        os.environ.setdefault("MPLCONFIGDIR", str(directory / "matplotlib"))


def _prepare_directory(directory: Path) -> bool:
    """Create `directory` if it is missing, and return whether it can hold the caches."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.lstat()
    except OSError:
        return False
    # Cached machine code is executed, so no other user may be able to write to a substitute. A
    # cluster job inherits its path as XDG_CACHE_HOME.
    is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_substitute = directory.name.startswith(_SUBSTITUTE_PREFIX)
    return os.access(directory, os.W_OK) and (is_private or not is_substitute)
