"""Detects files whose frames are shorter than 100 ms, such as DCASE 2019's 20 ms frames."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.events.frames import LABEL_MS

_CANDIDATE_FRAME_MS = (10, 20, 25, 40, 50)
_SAMPLED_RECORDINGS = 200


def validate_frame_length(
    recordings: Sequence[Events], counterparts: Sequence[Events], class_count: int, directory: Path, parameter: str
) -> None:
    """Raise SeldError if `recordings` are much longer than their `counterparts`, and match them only when compressed.

    Predictions that are merely padded match without compression. `parameter` sets the frame length of `directory`.
    """
    pairs = [pair for pair in zip(counterparts, recordings, strict=True) if len(pair[0]) and len(pair[1])]
    if not pairs or sum(second.end for _, second in pairs) < 1.5 * sum(first.end for first, _ in pairs):
        return
    pairs = pairs[:: -(-len(pairs) // _SAMPLED_RECORDINGS)]

    def compute_f_score(frame_ms: float) -> float:
        """The F-score of activity alone. At 100 ms, rows after the counterpart's last frame may be padding."""
        shared = total = 0
        for first, second in pairs:
            frame = (second.frame * frame_ms // LABEL_MS).astype(int)
            active = np.unique(first.frame * class_count + first.label)
            other = np.unique((frame * class_count + second.label)[(frame < first.end) | (frame_ms != LABEL_MS)])
            shared += len(np.intersect1d(active, other, assume_unique=True))
            total += len(active) + len(other)
        return 2 * shared / total

    best = max(_CANDIDATE_FRAME_MS, key=compute_f_score)
    margin = 0.2 if len(pairs) >= 5 else 0.6  # a few recordings can agree by chance
    if compute_f_score(best) > compute_f_score(LABEL_MS) + margin:
        raise SeldError(
            f"The files in {directory} are about {100 / best:g} times as long as their counterparts, and match them if "
            f"their frames last {best} ms. Set the frame length with `{parameter}={best}` (or 100, if correct), "
            f"or put the line `frame_ms = {best}` in that directory's seldkit.toml."
        )
