"""The options of scene synthesis, with their defaults and constraints."""

from dataclasses import dataclass
from pathlib import Path

from seld_data.settings import Constraint, Interval, validate_values

SCENE_FORMATS = ("foa", "mic")
_CONSTRAINTS: dict[str, Constraint] = {
    "scenes": Interval(1, 100_000),
    "seconds": Interval(1, 600),
    "rooms": Interval(1, 100_000),
    "overlap": Interval(1, 8),
    "moving": Interval(0, 1),
    "snr": Interval(-100, 200),
    "fold": Interval(0),
    "split": ("train", "val", "test"),
    "longest_decay": Interval(0.2, 5),
    "vary": Interval(0, 12),
    "format": SCENE_FORMATS,
}


@dataclass(frozen=True)
class SynthesisConfig:
    """See `seldkit.synthesise`. The field names are stored in each fold's record and hashed."""

    scenes: int = 100
    seconds: float = 60.0
    rooms: int = 20
    overlap: int = 3
    moving: float = 0.3
    snr: tuple[float, float] = (15.0, 35.0)
    fold: int = 1
    seed: int = 0
    responses: Path | None = None
    split: str = "train"
    longest_decay: float = 0.7  # the maximum reverberation time, in seconds
    vary: float | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        validate_values(vars(self), _CONSTRAINTS)

    @property
    def formats(self) -> tuple[str, ...]:
        return (self.format,) if self.format else SCENE_FORMATS
