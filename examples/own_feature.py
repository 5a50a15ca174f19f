"""A custom feature: the spectra of six virtual cardioids, which face along the axes.

From this directory:

    seld features CORPUS --cache CACHE --model own_feature.toml
    seld train --model own_feature.toml --cache CACHE --out RUN
"""

from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seldkit import Feature

AXES = np.vstack([np.eye(3), -np.eye(3)])  # (beam, xyz): front, left, up, back, right, down
WINDOW, BANDS = 1024, 64


class Beams(Feature):
    formats = ("foa",)
    hop = 480  # samples at 24 kHz for each row. With the hop and bins of `mel`, the two are stacked as one input
    shape = (len(AXES), BANDS)
    kinds = ("db",) * len(AXES)  # levels in decibels, from which the rules for `gain` and `mix` follow
    frequency_scale = "linear"
    defaults: ClassVar = {"directivity": 0.5}  # change it with --set own_feature:Beams.directivity=0.75

    def compute(self, data):
        """From (sample, channel) audio in the order W, Y, Z, X to (row, beam, band)."""
        directivity = self.settings["directivity"]
        beams = (1 - directivity) * data[:, :1] + directivity * data[:, [3, 1, 2]] @ AXES.T  # (sample, beam)
        padded = np.pad(beams, ((WINDOW // 2, WINDOW // 2), (0, 0)))  # so that row k is centered on sample k * hop
        frames = sliding_window_view(padded, WINDOW, axis=0)[:: self.hop]  # (row, beam, WINDOW)
        power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW))[..., 1:]) ** 2
        return 10 * np.log10(power.reshape(len(frames), *self.shape, -1).mean(-1) + 1e-10)

    def swapped(self, rows, moves):
        """Optional, for `swap = true`. Rotating or mirroring the scene permutes the beams.

        `rows` is a torch tensor of (clip, row, beam, band), and `moves.matrix` is (clip, 3, 3).
        """
        axes = rows.new_tensor(AXES)
        permutation = (axes @ moves.matrix @ axes.T).clamp(min=0)  # (clip, beam after, beam before)
        return permutation[:, None] @ rows
