"""The constructor argument of every network and output."""

from dataclasses import dataclass, field

from seld_data.units import TRACKS


@dataclass(frozen=True)
class Shapes:
    """The sizes of a network's inputs and output."""

    channels: int  # of inputs["audio"], like the next three. With no such input, channels and bins are 0
    frames: int
    bins: int
    rows_per_label: int  # frames in one label frame of 100 ms
    classes: int
    axes: int  # 3 for x, y and z, or 4 with distance
    visual: tuple[str, ...] = ()  # the names of the visual features
    tracks: int = TRACKS
    kinds: tuple[str, ...] = ()  # what each channel holds, such as "db" or "vector", or "" if its feature declares none
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # every input's shape, without the batch axis
    array: str = ""  # "stereo", or the positions of a custom array; see `seld_data.microphones`
    class_names: tuple[str, ...] = ()  # in index order
