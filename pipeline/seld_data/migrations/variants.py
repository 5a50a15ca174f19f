"""Variant records of earlier formats, as caches and runs stored them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from seld_data.errors import SeldError
from seld_data.features import FEATURES
from seld_data.features.registry import get_feature_class
from seld_data.features.variant import Variant, get_row_format
from seld_data.metadata_settings import READING_NAMES
from seld_data.plugins import hash_code_files
from seld_data.settings import Settings


def migrate_variant_record(record: dict[str, Any]) -> tuple[dict[str, Any], Settings]:
    """Return the record in the current format, and the source metadata that was removed from its settings.

    Format 1 had only built-in features and did not describe their rows. It stored the channel order and the label
    columns in each variant; they now belong to the source.
    """
    name, settings = record["name"], record["settings"]
    if "source" not in record:
        if name not in FEATURES:
            raise SeldError(f"This seldkit has no feature named {name!r}. Upgrade seldkit.")
        record = record | get_row_format(get_feature_class(name)(name, settings))
    metadata_names = {field for key, field in READING_NAMES.items() if key.startswith(f"{record['source']}.")}
    metadata = {key: value for key, value in settings.items() if key in metadata_names}
    return record | {"settings": {key: value for key, value in settings.items() if key not in metadata}}, metadata


def adopt_stored_code_hash(variant: Variant, stored_variants: Iterable[Variant]) -> Variant:
    """Return `variant`, with the key under which `stored_variants` has it if that is a key of format 2.

    Format 2 keyed a custom feature by a hash of whole files. Such arrays stay valid while the files are unchanged.
    """
    if "code" not in variant.settings:
        return variant
    old = replace(variant, settings=variant.settings | {"code": hash_code_files(variant.name)})
    return old if any(other.key == old.key for other in stored_variants) else variant
