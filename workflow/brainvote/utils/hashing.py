"""Hashes of source code, which trigger reruns: Snakemake does not track imported modules."""

import ast
import copy
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from brainvote.bundle import PACKAGE_DIRECTORY

_DISTRIBUTION_NAMES = {"PIL": "pillow", "sklearn": "scikit-learn", "yaml": "pyyaml"}
# A registry only lists implementations, so adding an entry must not rerun its importers.
_UNHASHED_MODULE_SUFFIX = ".registry"


@cache
def compute_code_hash(*modules: str) -> str:
    """Hash modules, their transitive brainvote imports, and the imported libraries' versions.

    Comments, docstrings and layout are ignored. A module called `registry` is hashed only if it is
    in `modules`, and never through an import.

    Parameters
    ----------
    *modules
        Full module names, such as "brainvote.models.svm".
    """
    digests: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module not in digests:
            inspect = _inspect_module if module.startswith("brainvote") else _inspect_library
            digests[module], imports = inspect(module)
            pending += imports
    return _hash_text(repr(sorted(digests.items())))


@cache
def compute_function_hash(module: str, function: str, *extra_modules: str) -> str:
    """Hash one function and the code that it reaches, but not the rest of its module.

    The hash covers the function without its decorators, the module-level definitions that it
    refers to directly or indirectly, and what those import, as in `compute_code_hash`. A name
    imported at module level from a sibling module is followed in the same way.

    Parameters
    ----------
    module
        Full name of the module that defines `function`.
    function
        Name of a module-level function.
    *extra_modules
        Full names of further modules to hash, such as those that `function` imports dynamically.
    """
    package = module.rpartition(".")[0]
    sources: dict[tuple[str, str], list[str]] = {}
    imports = set(extra_modules)
    pending = [(module, function)]
    while pending:
        owner, name = key = pending.pop()
        if key in sources:
            continue
        sources[key] = []
        for definition in _find_definitions(owner).get(name, ()):
            if key == (module, function) and isinstance(definition, ast.FunctionDef):
                definition = copy.copy(definition)
                definition.decorator_list = []
            sources[key].append(ast.dump(definition))
            if isinstance(definition, ast.ImportFrom) and (
                str(definition.module).rpartition(".")[0] == package
            ):
                pending.append((str(definition.module), definition.names[0].name))
                continue
            imports.update(_list_imports(definition))
            nodes = ast.walk(definition)
            pending += [(owner, node.id) for node in nodes if isinstance(node, ast.Name)]
    if not sources[module, function]:
        raise ValueError(f"Module {module} does not define {function}.")
    definitions = sorted(item for item in sources.items() if item[1])
    return _hash_text(repr(definitions) + compute_code_hash(*sorted(imports)))


@cache
def _find_definitions(module: str) -> dict[str, list[ast.AST]]:
    """Map each module-level name to the statements that bind it; an import binds one name."""
    definitions: dict[str, list[ast.AST]] = {}
    for statement in _parse_module(module).body:
        bindings: Iterable[tuple[str, ast.AST]]
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            bindings = [(statement.name, statement)]
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            bindings = _split_import(statement)
        else:
            bindings = [
                (node.id, statement)
                for node in ast.walk(statement)
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            ]
        for name, definition in bindings:
            definitions.setdefault(name, []).append(definition)
    return definitions


def _split_import(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, ast.AST]]:
    """Yield each name that `statement` binds, with an import of only that name."""
    for alias in statement.names:
        single_import = copy.copy(statement)
        single_import.names = [alias]
        yield alias.asname or alias.name.partition(".")[0], single_import


@cache
def _inspect_module(module: str) -> tuple[str, list[str]]:
    """Return the digest of a brainvote module, and the modules and libraries that it imports."""
    tree = _parse_module(module)
    templates = _read_templates(_get_source_path(module).parent)
    return _hash_text(ast.dump(tree) + templates), _list_imports(tree)


@cache
def _inspect_library(name: str) -> tuple[str, list[str]]:
    """Return the version of a library, and no imports."""
    from importlib import metadata  # Slow to import, and most jobs do not need it.

    with suppress(metadata.PackageNotFoundError):
        return metadata.version(_DISTRIBUTION_NAMES.get(name, name)), []
    return "absent", []


def _parse_module(module: str) -> ast.Module:
    """Parse a brainvote module and remove its docstrings."""
    tree = ast.parse(_get_source_path(module).read_bytes())
    for node in _iter_statements(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module):
            node.body = node.body[ast.get_docstring(node, clean=False) is not None :]
    return tree


def _list_imports(tree: ast.AST) -> list[str]:
    """List the brainvote modules and third-party libraries imported anywhere in `tree`."""
    names = []
    for node in _iter_statements(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
    modules = [
        name
        for name in names
        if name.startswith("brainvote.")
        and not name.endswith(_UNHASHED_MODULE_SUFFIX)
        and _get_source_path(name).is_file()
    ]
    libraries = {name.partition(".")[0] for name in names} - {"brainvote"}
    return [*modules, *(libraries - sys.stdlib_module_names)]


@cache
def _read_templates(directory: Path) -> str:
    """Concatenate the HTML templates in `directory`, since any of its modules may render them."""
    return "".join(path.read_text(encoding="utf-8") for path in sorted(directory.glob("*.html")))


def _iter_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Walk `node` like `ast.walk`, but skip the expressions, which are most of a tree."""
    yield node
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, block, ()):
            yield from _iter_statements(child)


def _get_source_path(module: str) -> Path:
    return PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:]).with_suffix(".py")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
