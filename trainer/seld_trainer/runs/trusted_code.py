"""The allowlist of custom code. A run from elsewhere must not import the classes that its record references.

Training with a class, or passing `trust_code=True`, adds that version of it. Each entry is an empty file in the user
directory, named by a hash of the code.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from seld_data.errors import SeldError
from seld_data.features import Variant
from seld_data.plugins import find_code_files, hash_class_code, hash_code_files, is_built_in_class
from seld_data.provenance import hash_file_sha256, hash_json
from seld_data.storage.files import get_user_directory
from seld_trainer.runs.record import Run

_process_allowlist: set[str] = set()  # also works if the user directory is read-only


def list_custom_classes(run: Run) -> list[str]:
    """The run's `module:Class` references that are not built in."""
    names = [*run.recipe.list_class_references(run.format), *(variant.name for variant in run.variants.values())]
    return [name for name in dict.fromkeys(names) if is_custom_class(name)]


def is_custom_class(reference: str) -> bool:
    return ":" in reference and not is_built_in_class(reference)


def hash_current_code(run: Run) -> dict[str, str]:
    """The current digest of each custom class, or the recorded digest if its file is missing."""
    digests = dict(run.code)
    for name in list_custom_classes(run):
        with suppress(SeldError):
            digests[name] = hash_class_code(name)
    return digests


def list_variant_config_files(variants: Iterable[Variant]) -> list[str]:
    """The Python files that built-in features execute, such as mmdet configs."""
    built_in = [variant for variant in variants if ":" not in variant.name]
    return [file for variant in built_in for file in variant.feature.list_code_files() if Path(file).is_file()]


def _list_allowlist_entries(name: str) -> list[str]:
    """The entries of a class or config file, any of which makes its current code trusted.

    Importing a class also runs the code beside it. That code may differ only in the files in which it was trusted.
    """
    if not re.fullmatch(r"[\w.]+:\w+", name):
        return [hash_json((name, hash_file_sha256(name)))]
    location = str(next(iter(find_code_files(name).values())).resolve())
    return [hash_json((name, hash_code_files(name))), hash_json(name, hash_class_code(name), location)]


def add_trusted_code(names: Iterable[str]) -> None:
    """Add the current code of custom classes or config files to the allowlist."""
    for entry in (entry for name in names for entry in _list_allowlist_entries(name)):
        _process_allowlist.add(entry)
        with suppress(OSError):
            (get_user_directory() / "trusted").mkdir(parents=True, exist_ok=True)
            (get_user_directory() / "trusted" / entry).touch()


def is_code_trusted(name: str) -> bool:
    directory = get_user_directory() / "trusted"
    return any(entry in _process_allowlist or (directory / entry).exists() for entry in _list_allowlist_entries(name))


def require_trusted_code(run: Run, trust_code: bool = False, with_features: bool = False) -> None:
    """Raise SeldError unless the run's custom code is in the allowlist and unchanged since training.

    `trust_code` adds the current code to the allowlist. `with_features` includes the code that computes features.
    """
    config_files = list_variant_config_files(run.variants.values()) if with_features else []
    require_trusted_references(run.path, list_custom_classes(run), config_files, run.code, trust_code)


def require_trusted_references(
    model_path: Path, classes: list[str], config_files: list[str], digests: Mapping[str, str], trust_code: bool
) -> None:
    """`digests` has the hash of each class at the time of training."""
    if trust_code:
        add_trusted_code(classes + config_files)
        return
    for name in classes + config_files:
        if name in digests and digests[name] != hash_class_code(name):
            raise SeldError(
                f"The code of {name} has changed since {model_path} was trained. Train again or restore the code. "
                "To run the old weights with the new code, add `trust_code=True`."
            )
        if not is_code_trusted(name):
            file = next(iter(find_code_files(name).values())) if name in classes else name
            raise SeldError(
                f"{model_path} needs {name}, so using it would run the code in {file}. If you trust that code, "
                "add `trust_code=True` once."
            )
