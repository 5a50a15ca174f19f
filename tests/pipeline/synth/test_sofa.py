"""Source positions and receiver layouts of SOFA files."""

import h5py
import numpy as np
import pytest

from seld_data.errors import SeldError
from seld_data.geometry import SPHERE_RADIUS, get_capsule_axes, to_vectors
from seld_pipeline.synth.encoding import encode_impulse_response
from seld_pipeline.synth.sofa import read_sofa

AZIMUTHS = np.arange(-150, 180, 60)
POINTS = 3 * to_vectors(AZIMUTHS, np.full(6, 15))
LISTENER = np.array([[0.3, 0.2, 1.0]])


def write_sofa(path, format, **variables):
    responses = [encode_impulse_response(np.array([30]), np.ones(1), point[None] / 3, (format,)) for point in POINTS]
    defaults = {"Data.IR": responses, "Data.SamplingRate": [24_000], "ReceiverPosition": np.zeros((4, 3, 1))}
    with h5py.File(path, "w") as file:
        file.update(defaults | {"ListenerPosition": LISTENER} | variables)
    return path


@pytest.mark.parametrize("format", ["foa", "mic"])
@pytest.mark.parametrize(
    "variables",
    [
        {"SourcePosition": POINTS + LISTENER},
        {"SourcePosition": POINTS},
        {"SourcePosition": POINTS + LISTENER - [0, 0, 0.9], "EmitterPosition": [[[0], [0], [0.9]]]},
        {"SourcePosition": LISTENER, "EmitterPosition": POINTS.T[None]},
        {"SourcePosition": POINTS + LISTENER - [0, 1, 0], "SourceView": [[0, 1, 0]], "EmitterPosition": [[1, 0, 0]]},
    ],
    ids=["room coordinates", "relative to the listener", "raised emitter", "moving emitter", "rotated source"],
)
def test_positions_and_format_match_the_direct_sound(tmp_path, format, variables):
    room = read_sofa(write_sofa(tmp_path / "room.sofa", format, **variables))
    assert room.formats == (format,)
    np.testing.assert_allclose(room.points, POINTS, atol=1e-9)


@pytest.mark.parametrize(("format", "radius"), [("foa", 0), ("mic", 0), ("mic", SPHERE_RADIUS)])
def test_positions_that_miss_the_direct_sound_raise(tmp_path, format, radius):
    sources, receivers = 3 * to_vectors(AZIMUTHS + 17, np.full(6, 15)) + LISTENER, radius * get_capsule_axes()
    with pytest.raises(SeldError, match="Correct SourcePosition"):
        read_sofa(write_sofa(tmp_path / "room.sofa", format, SourcePosition=sources, ReceiverPosition=receivers))
