"""The settings of a recipe, grouped by concern. See docs/reference/settings.md.

In a TOML file, in overrides and in run.json the settings are flat: `batch = 32` sets `recipe.training.batch`.
A field's key is its name, unless its metadata gives another.
"""

from dataclasses import dataclass, field, fields
from typing import Any

from seld_data.settings import Settings


@dataclass(frozen=True)
class InputSettings:
    """The network's input features and their normalization."""

    foa: list[str] = field(default_factory=list)
    mic: list[str] = field(default_factory=list)
    stereo: list[str] = field(default_factory=list)
    visual: list[str] = field(default_factory=list)
    visual_frames: str = "first"
    standardise: bool = True
    relative_level: bool = False
    clip: int = 250  # feature rows; see `Recipe.get_rows_per_label`
    feature_settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingSettings:
    """The training budget and the optimizer."""

    batch: int = 128
    epochs: int = 0
    steps: int = 0
    minutes: float = 0.0
    rate: float = 1e-3
    schedule: str = "constant"
    weight_decay: float = 0.0
    decoupled_decay: bool = False
    activity_weight: float = 0.0
    average: float = 0.0
    tensorboard: bool = False
    compile: bool = False
    bfloat16: bool = True

    @property
    def has_budget(self) -> bool:
        return bool(self.epochs or self.steps or self.minutes)


@dataclass(frozen=True)
class FineTuningSettings:
    """The use of initial weights, and the modules that are trained. Modules are named by glob patterns."""

    freeze: list[str] = field(default_factory=list)
    rate_scale: dict[str, float] = field(default_factory=dict)
    init_modules: list[str] = field(default_factory=list)
    keep_classes: bool = True
    estimate_statistics: bool = False


@dataclass(frozen=True)
class ValidationSettings:
    """The recordings that select the checkpoint, and the number of validations."""

    mode: str = field(default="rooms", metadata={"key": "validation"})
    rooms: list[str] = field(default_factory=list, metadata={"key": "validation_rooms"})
    count: int = field(default=20, metadata={"key": "validations"})


@dataclass(frozen=True)
class AugmentationSettings:
    """Random transforms of each training batch. Zero disables a transform."""

    swap: bool = False
    mix: float = 0.0
    mixup: float = 0.0
    gain: float = 0.0
    equalise: float = 0.0
    frequency_shift: int = 0
    time_mask: float = 0.0
    frequency_mask: float = 0.0


@dataclass(frozen=True)
class InferenceSettings:
    """Sliding-window inference and decoding."""

    threshold: float = 0.5
    tune_thresholds: bool = False
    hop: float = 0.0  # seconds
    rotations: int = 1
    smoothing: float = 0.0  # seconds


SECTIONS: dict[str, Any] = {
    "inputs": InputSettings,
    "training": TrainingSettings,
    "fine_tuning": FineTuningSettings,
    "validation": ValidationSettings,
    "augmentation": AugmentationSettings,
    "inference": InferenceSettings,
}


def map_flat_keys_to_fields(section: Any) -> dict[str, str]:
    """For each flat key of a settings class, the name of its field."""
    return {entry.metadata.get("key", entry.name): entry.name for entry in fields(section)}
