"""Permuted channels, which only the labels reveal."""

import re

import numpy as np
import pytest

from seld_data.errors import SeldError
from seld_data.geometry import to_vectors
from seld_pipeline.synth.encoding import encode_impulse_response
from support import build_cache, make_noise, train_tiny_run, write_wav

DIRECTIONS = [(20, 10), (110, 30), (-75, 10), (-160, 0)]


def write_permuted_source(root, format, order, directions=DIRECTIONS, labeled=DIRECTIONS):
    """One recording with a second of noise from each of `directions`, whose labels state those in `labeled`."""
    parts = []
    for burst, direction in zip(make_noise(1).T, directions, strict=True):
        response = encode_impulse_response(np.zeros(1, int), np.ones(1), to_vectors(*direction)[None], (format,))
        parts.append(np.column_stack([np.convolve(burst, taps, "same") for taps in response]))
    path = write_wav(root / "train/a.wav", np.concatenate(parts)[:, order])
    path.with_suffix(".csv").write_text("".join("{},0,0,{},{}\n".format(i, *labeled[i // 10]) for i in range(40)))
    return root


@pytest.mark.slow
@pytest.mark.parametrize(("format", "order"), [("mic", [1, 0, 2, 3]), ("mic", [1, 2, 3, 0]), ("foa", [0, 3, 1, 2])])
def test_permuted_channels_are_refused_and_the_advice_works(tmp_path, format, order):
    def train_on_source():
        cache = build_cache(source, tmp_path / "cache", format=format)
        return train_tiny_run(cache, tmp_path / "run", format=format, settings={"validation": "none"})

    source = write_permuted_source(tmp_path / "data", format, order)
    line = f'channels = "{",".join(map(str, np.argsort(order) + 1))}"'
    with pytest.raises(SeldError, match=re.escape(line)):
        train_on_source()
    (source / "seldkit.toml").write_text(line)
    assert train_on_source().progress["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["foa", "mic"])
@pytest.mark.parametrize("labeled", [[(0, 0)] * 4, [(-30, 0), (30, 0), (0, 20), (10, -20)]])
def test_a_dominant_static_interferer_is_not_a_permutation(tmp_path, format, labeled):
    source = write_permuted_source(tmp_path / "data", format, [0, 1, 2, 3], [(90, 0)] * 4, labeled)
    cache = build_cache(source, tmp_path / "cache", format=format)
    assert train_tiny_run(cache, tmp_path / "run", format=format, settings={"validation": "none"}).progress["finished"]
