"""Numba's `njit`, with a disk cache for each CPU type that needs no writable installation.

Numba's index distinguishes CPU types, but numbers the data files without a lock. If two types of
cluster node compile at once into one directory, one may later load the other's machine code.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching, codegen, config

from brainvote.utils.cache_home import get_cache_home


@cache
def _get_cpu_directory_name() -> str:
    """Return a name that identifies the CPU model and the features that numba compiles for."""
    cpu_name = config.CPU_NAME or binding.get_host_cpu_name()
    features = (
        codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    )
    return f"numba-{cpu_name}-{hashlib.sha256(features.encode()).hexdigest()[:12]}"


class ConfiguredCacheLocator(caching.UserProvidedCacheLocator):
    """Caches under NUMBA_CACHE_DIR, if that is set."""

    def get_cache_path(self) -> str:
        return str(Path(super().get_cache_path(), _get_cpu_directory_name()))


class PackageCacheLocator(caching.InTreeCacheLocator):
    """Caches in the `__pycache__` directory of the function's module."""

    def get_cache_path(self) -> str:
        return str(Path(super().get_cache_path(), _get_cpu_directory_name()))


class HomeCacheLocator(caching.InTreeCacheLocator):
    """Caches under `get_cache_home`, which is always writable."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)
        package_name = self.get_suitable_cache_subpath(source_path)
        self._directory = get_cache_home() / "brainvote" / _get_cpu_directory_name() / package_name

    def get_cache_path(self) -> str:
        return str(self._directory)


# Numba uses the first locator whose directory is writable.
_LOCATOR_CLASSES = ",".join(
    f"{__name__}.{locator.__name__}"
    for locator in (ConfiguredCacheLocator, PackageCacheLocator, HomeCacheLocator)
)


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return the decorator `numba.njit(**options)`, with this module's cache locations."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        # Numba reads the setting as it decorates. Restoring it leaves other libraries unaffected.
        user_classes = config.CACHE_LOCATOR_CLASSES
        config.CACHE_LOCATOR_CLASSES = user_classes or _LOCATOR_CLASSES
        try:
            return numba.njit(**options)(function)
        finally:
            config.CACHE_LOCATOR_CLASSES = user_classes

    return compile_lazily
