"""Saving a model as a directory that needs no run, cache or corpus."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seld_data.errors import SeldError
from seld_data.settings import flatten_settings
from seld_data.storage import saved_model
from seld_data.storage.protected_writer import ProtectedWriter, back_up_file
from seld_trainer.runs.record import RECORD, Run, open_run_if_trained
from seld_trainer.runs.results import build_model_provenance, build_provenance
from seldkit.arguments import StrPath
from seldkit.model_card import format_model_card

if TYPE_CHECKING:
    from seld_trainer.models.seld_model import SeldModel

log = logging.getLogger("seldkit")


def save(run: StrPath, out: StrPath, *, onnx: bool = False, trust_code: bool = False, force: bool = False) -> Path:
    """Write a run's best model as config.json, model.safetensors and the model card README.md.

    Args:
        run: A run, or a saved model.
        out: The output directory. It is then accepted wherever a run is.
        onnx: Also write model.onnx, one graph from samples to activations. It needs the onnx extra.
        trust_code: Whether to import custom code that the run names and that is not trusted yet.
        force: Whether to replace another model, or files that were edited.

    Returns:
        The output directory.
    """
    record = open_run_if_trained(run)
    if record and not record.progress["finished"]:
        log.warning(f"{record.path} has not finished training; this is its best checkpoint so far.")
    from seld_trainer.runs.loading import load_model

    write_saved_model(load_model(run, trust_code=trust_code), record, Path(out), onnx, force)
    return Path(out)


def write_saved_model(model: "SeldModel", run: Run | None, directory: Path, onnx: bool, force: bool) -> None:
    """`run` is None for the pretrained detector."""
    if (directory / RECORD).exists():
        raise SeldError(f"{directory} is a run. Save the model to another directory.")
    provenance = build_provenance([run], {}, None) if run else build_model_provenance(model, {})
    _reject_absolute_paths(model.config.to_dict())
    config = {"version": saved_model.VERSION, "model": model.config.to_dict()}
    files = {
        saved_model.WEIGHTS_FILE: _serialize_weights(model, run),
        saved_model.CONFIG_FILE: (json.dumps(config, indent=1) + "\n").encode(),
        saved_model.CARD_FILE: format_model_card(model.config, run).encode(),
    }
    writer, onnx_path = ProtectedWriter("saved model", force), directory / saved_model.ONNX_FILE
    writer.require_overwritable([*(directory / name for name in files), onnx_path], provenance)
    if onnx:
        from seldkit.onnx_export import export_onnx

        files[saved_model.ONNX_FILE] = export_onnx(model)
    elif onnx_path.exists() and not writer.get_provenance(onnx_path):  # foreign or edited, so `force` is set
        back_up_file(onnx_path)
    elif writer.get_provenance(onnx_path) != provenance:
        writer.remove_if_unmodified(onnx_path)
    for name, content in files.items():
        with writer.write_file(directory / name, provenance) as temporary_path:
            temporary_path.write_bytes(content)


def _serialize_weights(model: "SeldModel", run: Run | None) -> bytes:
    import torch
    from safetensors.torch import save as serialize

    tensors = {
        key: values.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, values in model.state_dict().items()
    }
    if run is None:
        return serialize(tensors)
    if fingerprints := run.read_fingerprint_bytes():
        tensors[saved_model.FINGERPRINTS_KEY] = torch.frombuffer(bytearray(fingerprints), dtype=torch.uint8)
    record = run.to_record() | {"cache": ".", "classes_without_distance": model.config.classes_without_distance}
    return serialize(tensors, {saved_model.RECORD_KEY: json.dumps(record)})


def _reject_absolute_paths(config: Mapping[str, Any]) -> None:
    for key, value in flatten_settings(config).items():
        if isinstance(value, str) and os.path.isabs(value):
            raise SeldError(
                f"The model cannot be shared, because {key} is {value}, a path of this machine. Train it with a "
                "relative path or a Hugging Face id there."
            )
