"""The directory of a saved model, local or on the Hugging Face Hub.

    config.json          the format version and the `ModelConfig`
    model.safetensors    the state dict; for a trained model also the run's record and its audio fingerprints
    README.md            the model card
    model.onnx           optional

The record lies in the weights file, as in a checkpoint, so that the lineage cannot be separated from the weights.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError

VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, CARD_FILE, ONNX_FILE = "config.json", "model.safetensors", "README.md", "model.onnx"
RECORD_KEY, FINGERPRINTS_KEY = "seldkit_run", "sounds"  # a metadata entry and a tensor of the weights file

_HUB_REFERENCE = re.compile(r"([\w.-]+/[\w.-]+)(?:@(.+))?")


def is_saved_model(directory: Path) -> bool:
    return (directory / CONFIG_FILE).is_file() and (directory / WEIGHTS_FILE).is_file()


def resolve_model_path(path: str | os.PathLike[str]) -> Path:
    """Download hf://owner/name or hf://owner/name@revision to the hub's cache. Any other path is returned as it is."""
    scheme, _, reference = str(Path(path)).partition(":/")  # Path reduces the two slashes to one
    if scheme != "hf":
        return Path(path)
    if not (match := _HUB_REFERENCE.fullmatch(reference)):
        raise SeldError(f"hf://{reference} is not of the form hf://owner/name or hf://owner/name@revision.")
    from huggingface_hub import snapshot_download

    try:
        directory = Path(snapshot_download(match[1], revision=match[2], allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]))
    except Exception as error:  # the hub raises the errors of whichever HTTP library it uses
        raise SeldError(
            f"Cannot download hf://{reference} ({type(error).__name__}). Check the name, the revision and your "
            f"access, or download {CONFIG_FILE} and {WEIGHTS_FILE} into a directory and name that."
        ) from None
    if not is_saved_model(directory):
        raise SeldError(f"hf://{reference} is not a saved model: it lacks {CONFIG_FILE} or {WEIGHTS_FILE}.")
    return directory


def read_embedded_run_record(path: Path | str) -> dict[str, Any] | None:
    """Return the run's record from a safetensors file, or None if it has none."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {}).get(RECORD_KEY, "null"))
    except (SafetensorError, ValueError) as error:
        raise SeldError(f"{path} is damaged ({error}). Copy or download it again.") from None


def read_embedded_fingerprints(path: Path) -> bytes:
    """Return the content of the run's fingerprint file, or b"" if the safetensors file has none."""
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return file.get_tensor(FINGERPRINTS_KEY).tobytes() if FINGERPRINTS_KEY in file.keys() else b""  # noqa: SIM118
