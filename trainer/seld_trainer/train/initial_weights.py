"""Reading the weights that `init` names. Their classes and lineage come from the file, never from its directory."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seld_data.corpus.classes import STARSS_CLASSES, map_class_indices
from seld_data.storage.fingerprint_files import read_fingerprint_file
from seld_data.storage.saved_model import resolve_model_path
from seld_data.storage.weights import read_checkpoint, read_tensors
from seld_trainer.migrations.run_records import find_format_1_record
from seld_trainer.runs.leaks import TrainingHistory
from seld_trainer.runs.record import Run, open_run, parse_run_record

if TYPE_CHECKING:
    from torch import Tensor

_OFFICIAL_KEYS: dict[str, Any] = {
    r"^conv_block_list\.(\d)": lambda match: f"blocks.{int(match[1]) // 3}",
    r"^mhsa_block_list\.(\d)": r"attention.\1.self_attn",
    r"^layer_norm_list\.(\d)": r"attention.\1.norm",
    r"^fnn_list\.0": "hidden",
    r"^fnn_list\.1": "head",
}


@dataclass(frozen=True)
class InitialWeights:
    path: Path
    state: dict[str, "Tensor"]  # with the keys of a `SeldModel`
    record: dict[str, Any]  # the entries of run.json that are known; official weights have only a few
    fingerprints: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the lineage's audio, by digest

    @property
    def classes(self) -> list[str]:
        return list(self.record.get("classes", ()))

    @property
    def run(self) -> Run | None:
        """The run that wrote the weights, if they have its whole record."""
        return parse_run_record(self.path.parent, self.record) if "version" in self.record else None

    @property
    def history(self) -> TrainingHistory:
        run = self.run
        return TrainingHistory(run.lineage, self.fingerprints, frozenset(run.validation)) if run else TrainingHistory()

    def find_learned_classes(self, classes: Sequence[str], distance: bool = False) -> set[str]:
        """Return those of `classes` that the weights were trained to detect or, with `distance`, to range."""
        if distance and not self.record.get("distance"):
            return set()
        excluded = self.record.get("classes_without_distance" if distance else "unlearned_classes", ())
        pairs = zip(self.classes, map_class_indices(self.classes, classes), strict=True)
        return {classes[index] for name, index in pairs if index >= 0 and name not in excluded}


def read_initial_weights(init: Path) -> InitialWeights:
    """Read a run's best checkpoint, a saved model, a checkpoint file, or official weights of 2022 to 2024."""
    import torch

    init = resolve_model_path(init)
    path = open_run(init).best if init.is_dir() else init
    state = read_tensors(path, torch)
    if "mean" not in state:
        return _convert_network_state_dict(path, state)
    content = read_checkpoint(path, torch)
    if "run" not in content and (record := find_format_1_record(path.resolve(), content)):
        return InitialWeights(
            path, state, record, TrainingHistory.from_run(open_run(path.resolve().parent)).fingerprints
        )
    fingerprints = read_fingerprint_file(io.BytesIO(content["sounds"].numpy())) if "sounds" in content else {}
    return InitialWeights(path, state, content.get("run", {}), fingerprints)


def _convert_network_state_dict(path: Path, state: dict[str, "Tensor"]) -> InitialWeights:
    """Convert the state dict of a network. An official head has 3 tracks of 3 axes, or 4 with distance."""
    rows_per_class = len(state.get("fnn_list.1.bias", ())) / len(STARSS_CLASSES)
    for pattern, replacement in _OFFICIAL_KEYS.items():
        state = {re.sub(pattern, replacement, key): values for key, values in state.items()}
    record = {"classes": STARSS_CLASSES, "distance": rows_per_class == 12} if rows_per_class in (9, 12) else {}
    return InitialWeights(path, {f"network.{key}": values for key, values in state.items()}, record)
