"""Classes named as `module:Class`: a feature, a network or an output, built-in or custom.

A module is searched for on Python's path, then in the working directory. `hash_class_code` reads the code without
running it, so that results can be tied to the code that made them before anything is imported.
"""

import ast
import importlib
import os
import pkgutil
import re
import sys
import sysconfig
import time
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError
from seld_data.provenance import hash_json
from seld_data.used_code import select_used_code

_PACKAGES = ("seld_data", "seld_pipeline", "seld_trainer", "seldkit")
_BUILT_IN = re.compile(r"(seldkit|(seld_data\.features|seld_pipeline|seld_trainer\.(models|outputs))[\w.]*):[A-Z]\w*")
_ADVICE = "Write it as module:Class, with the module in a file in the working directory or on PYTHONPATH."
_START_TIME = time.time()
_imported_hashes: dict[str, str] = {}  # the code hash of each imported custom module


def is_built_in_class(reference: str) -> bool:
    """Whether `module:Class` names one of seldkit's classes."""
    return bool(_BUILT_IN.fullmatch(reference))


def _find_source_file(module: str) -> Path | None:
    """The module's source file, found without importing it or the packages above it."""
    directories, origin = [*sys.path, os.getcwd()], None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, directories)) is None:
            return None
        origin = spec.origin
        directories = [
            os.path.join(directory, part) for directory in directories if os.path.isdir(os.path.join(directory, part))
        ]
    return Path(origin) if origin and origin.endswith(".py") else None


@lru_cache(256)
def _parse_source(source: bytes, file: Path) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    """The code without its comments and layout, and its import statements."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise SeldError(f"{file} is not valid Python: {error}.") from None
    return ast.unparse(tree), [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def _iter_imported_names(module: str, file: Path) -> Iterator[str]:
    """The candidate names of all modules that importing `module` imports."""
    package = module.split(".") if file.name == "__init__.py" else module.split(".")[:-1]
    yield module.rpartition(".")[0]
    for node in _parse_source(file.read_bytes(), file)[1]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
            parts = package[: len(package) + 1 - node.level] if node.level else []
            base = ".".join([*parts, *filter(None, [node.module])])
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def find_code_files(reference: str) -> dict[str, Path]:
    """The class's module, then the custom modules that it imports. Installed libraries are omitted."""
    importlib.invalidate_caches()
    root_module = reference.partition(":")[0]
    is_importable = re.fullmatch(r"\w+(\.\w+)*:\w+", reference) and root_module != "__main__"
    if not is_importable or not (file := _find_source_file(root_module)):
        raise SeldError(f"Cannot find {reference}. {_ADVICE}")
    libraries = [sysconfig.get_path("stdlib")]
    files, pending = {root_module: file}, [root_module]
    while pending:
        module = pending.pop()
        for name in _iter_imported_names(module, files[module]):
            top_level = name.partition(".")[0]
            if name and name not in files and top_level not in _PACKAGES and (found := _find_source_file(name)):
                installed = "site-packages" in found.parts or any(map(found.is_relative_to, libraries))
                if top_level == root_module.partition(".")[0] or not installed:
                    files[name] = found
                    pending.append(name)
    return files


def _read_module_sources(reference: str) -> dict[str, str]:
    return {name: _parse_source(file.read_bytes(), file)[0] for name, file in find_code_files(reference).items()}


@lru_cache(64)
def _hash_used_code(sources: tuple[tuple[str, str], ...], class_name: str) -> str:
    return hash_json(select_used_code(dict(sources), class_name))


def hash_class_code(reference: str) -> str:
    """A hash of the code that `module:Class` uses, without comments and docstrings, or "" for a built-in class."""
    if is_built_in_class(reference):
        return ""
    return _hash_used_code(tuple(_read_module_sources(reference).items()), reference.partition(":")[2])


def hash_code_files(reference: str) -> str:
    """A hash of all the code that importing the custom `module:Class` runs. Version 0.2.0 stored this hash."""
    return hash_json(_read_module_sources(reference))


def load_class(reference: str, base_class: type, role: str) -> Any:
    """Import `module:Class`, which must be a subclass of `base_class`. `role`, such as "network", is for messages."""
    try:
        if not is_built_in_class(reference):
            _import_or_reload_module(reference)
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise SeldError(f"Cannot import the {role} {reference} ({error}). {_ADVICE}") from None
    if not (isinstance(found, type) and issubclass(found, base_class)):
        raise SeldError(f"The {role} {reference} is not a subclass of {base_class.__name__}.")
    return found


def _import_or_reload_module(reference: str) -> None:
    """Import a custom module, reloading it if it was edited, so that the running code matches its hash."""
    module, digest, files = reference.partition(":")[0], hash_code_files(reference), find_code_files(reference)
    if module in _imported_hashes:
        edited = _imported_hashes[module] != digest
    else:
        edited = any(name in sys.modules and file.stat().st_mtime > _START_TIME for name, file in files.items())
    for name in files if edited else ():
        sys.modules.pop(name, None)
    # Python's cached bytecode misses an edit that keeps a file's size within one second.
    path, no_bytecode = list(sys.path), sys.dont_write_bytecode
    sys.path.append(os.getcwd())
    sys.dont_write_bytecode = True
    try:
        importlib.import_module(module)
    finally:
        sys.path[:], sys.dont_write_bytecode = path, no_bytecode
    _imported_hashes[module] = digest
