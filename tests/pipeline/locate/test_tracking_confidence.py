import numpy as np
import pytest

from seld_pipeline.locate.steering import GRID
from seld_pipeline.locate.tracking import track_directions


@pytest.mark.parametrize(
    ("direct", "rival", "diffuse", "warning"),
    [(2, 0, 20, ""), (2, 1, 0, ""), (2, 1.9, 0, "another direction"), (0.1, 0, 0, "too little direct sound")],
)
def test_confidence_is_low_for_a_rival_direction_but_not_for_reverberation(direct, rival, diffuse, warning):
    """The arguments are vote weights per frame."""
    weights = np.full((20, len(GRID)), diffuse / len(GRID), np.float32)
    weights[:, [300, 700]] += np.float32([direct, rival])
    [track] = track_directions(weights, [slice(0, 20)])
    assert warning in track.warning and bool(track.warning) == bool(warning)
