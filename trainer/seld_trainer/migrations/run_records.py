"""The content of run.json in earlier formats."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from seld_data.corpus.metadata import SourceMetadata
from seld_data.errors import SeldError
from seld_data.migrations.variants import migrate_variant_record
from seld_data.plugins import hash_class_code, hash_code_files
from seld_data.storage.files import read_json
from seld_data.storage.paths import find_project_directory
from seld_trainer.registry import to_registry_name

_FORMAT_1_RELEASE = "0.1.0"


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    if record["version"] == 1:
        record = _migrate_format_1_record(dict(record))
    if record["version"] == 2:
        record = record | {"version": 3, "recipe": _migrate_network_and_output(record["recipe"])}
        record["code"] = {name: _migrate_code_hash(name, digest) for name, digest in record.get("code", {}).items()}
    return record


def _migrate_network_and_output(recipe: dict[str, Any]) -> dict[str, Any]:
    """Format 2 named a built-in class as `module:Class`, and its constructor had other defaults."""
    options = recipe.get("options", {})
    if recipe["network"] == "seld_trainer.models.swift:Swift":
        options = {"width": 16, "dropout": 0.1, "look_weight": 0.0, "pool": False} | options
    elif recipe["network"] == "seld_trainer.models.seldnet:SeldNet" and options.get("mixer_layers"):
        options = {"mixer_bypass": False} | options
    names = {key: to_registry_name(recipe[key]) for key in ("network", "output") if key in recipe}
    return recipe | names | {"options": options}


def _migrate_code_hash(reference: str, digest: str) -> str:
    """Format 2 hashed whole files. If they are unchanged, return the hash of the code that the class uses."""
    with suppress(SeldError):
        if digest == hash_code_files(reference):
            return hash_class_code(reference)
    return digest


def _migrate_format_1_record(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored the audio digests as "heard" instead of a lineage, and the channel order in each variant."""
    variants = {name: migrate_variant_record(variant) for name, variant in record["variants"].items()}
    order = next(metadata["order"] for _, metadata in variants.values() if "order" in metadata)
    chosen_on_test = record["recipe"].get("validation") == "test"
    names = record["training"] if chosen_on_test else record["training"] + record["validation"]
    lineage = {"audio": record.pop("heard"), "names": {record["format"]: names}, "chosen_on_test": chosen_on_test}
    return record | {
        "version": 2,
        "variants": {name: variant for name, (variant, _) in variants.items()},
        "lineage": lineage,
        "software": record["software"] | {"seldkit": _FORMAT_1_RELEASE},
        "readings": [SourceMetadata(order=order).get_key_settings("audio", record["format"])],
    }


def find_format_1_record(checkpoint: Path, content: dict[str, Any]) -> dict[str, Any] | None:
    """Return the run.json beside a format 1 checkpoint, which embeds no record, if format 1 started that run."""
    path = checkpoint.with_name("run.json")
    if content.get("version") != 1 or checkpoint.name not in ("best.pt", "last.pt") or not path.is_file():
        return None
    record = read_json(path)
    is_format_1 = record.get("version") == 1 or record.get("software", {}).get("seldkit") == _FORMAT_1_RELEASE
    return record if is_format_1 else None


def find_moved_cache(cache: Path, run_directory: Path, audio_digests: list[str]) -> str:
    """Formats 1 and 2 stored an absolute path. Prefer a cache of this audio that ends the same way in the project."""
    project = find_project_directory(run_directory)
    for start in range(1, len(cache.parts)) if not cache.is_relative_to(project) else ():
        candidate = project.joinpath(*cache.parts[start:])
        for file in candidate.glob("digests/*.json"):
            if not cache.exists() or not {*audio_digests}.isdisjoint(entry[2] for entry in read_json(file).values()):
                return str(candidate)
    return str(cache)
