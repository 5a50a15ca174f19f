"""Detects permuted channels in the training audio, by comparing its cached intensity vectors with its labels.

Audio alone cannot show them: a permutation of the tetrahedron's capsules, or of X, Y and Z, equals another scene.
"""

import itertools
from collections import defaultdict

import numpy as np

from seld_data.cache import Cache
from seld_data.errors import SeldError
from seld_data.geometry import FOA_AXES, get_capsule_axes
from seld_data.units import CHANNELS, LABEL_HOP
from seld_trainer.runs.record import Run

_INTENSITY_FEATURES = {"foa": "iv", "mic": "piv"}
_SAMPLED_RECORDINGS, _SAMPLED_FRAMES, _MIN_FRAMES = 16, 600, 20  # per source, per recording, and per source
_BAND_FRACTION = 0.4  # the mel bands below about 1.5 kHz, where spaced capsules do not alias
_MIN_COSINE, _MIN_COSINE_GAIN = 0.7, 0.25  # mean cosines of the angles to the labels: of a permutation, and its gain
# Some permutation maps any one direction near any other, so a static interferer would fit labels that hardly vary. The
# measured directions must therefore also follow the labels: this is their least covariance, of at most 1.
_MIN_COVARIANCE = 0.1


def reject_permuted_channels(run: Run, cache: Cache) -> None:
    """Raise SeldError if the labels of a source fit its audio far better with another order of the channels."""
    if (feature := _INTENSITY_FEATURES.get(cache.microphone)) not in run.variants:
        return
    groups = defaultdict(list)
    for name in run.training + run.validation:
        if (entry := cache.entries[name]).labels and entry.metadata.order in (None, "acn", "n3d"):
            groups[entry.source, entry.metadata.channels or "1,2,3,4"].append(name)
    # (channel, xyz): each channel's gain, apart from a constant, is the product of its row and the direction.
    gains = get_capsule_axes() if cache.format == "mic" else np.vstack([np.zeros(3), np.eye(3)[[*FOA_AXES]]])
    orders = [[*order] for order in itertools.permutations(range(CHANNELS)) if cache.format == "mic" or not order[0]]
    for (source, channels), names in groups.items():
        sampled = names[:: -(-len(names) // _SAMPLED_RECORDINGS)]
        labeled, measured = np.concatenate([_read_directions(cache, name, feature) for name in sampled], 1)
        if len(labeled) >= _MIN_FRAMES:
            permuted = np.stack([measured @ (np.linalg.pinv(gains) @ gains[order]).T for order in orders])
            cosines = np.vecdot(labeled, permuted).mean(1)
            best = cosines.argmax()
            covariance = np.vecdot(labeled - labeled.mean(0), permuted[best]).mean()
            if cosines[best] > max(_MIN_COSINE, cosines[0] + _MIN_COSINE_GAIN) and covariance > _MIN_COVARIANCE:
                selection = ",".join(channels.split(",")[index].strip() for index in orders[best])
                raise SeldError(
                    f"The labels of {source} fit its audio only with the channels in the order {selection}. Put the "
                    f'line `channels = "{selection}"` in its seldkit.toml (or `order = "fuma"` for FuMa), or correct '
                    "the labels' axes. Then repeat `seldkit.cache_features`."
                )


def _read_directions(cache: Cache, recording: str, feature: str) -> np.ndarray:
    """(labeled or measured, frame, xyz): unit vectors in the first frames that have a single source."""
    events, rows_per_label = cache.labels(recording), LABEL_HOP // cache.get_variant(feature).hop
    rows = cache.read(recording, feature, 0, _SAMPLED_FRAMES * rows_per_label)
    events = events[(np.bincount(events.frame)[events.frame] == 1) & (events.frame < len(rows) // rows_per_label)]
    low_band = rows[..., : round(_BAND_FRACTION * rows.shape[2])].sum(2)[:, np.argsort(FOA_AXES)]
    measured = low_band[events.frame[:, None] * rows_per_label + np.arange(rows_per_label)].sum(1)
    return np.stack([events.vectors, measured / (np.linalg.norm(measured, axis=1, keepdims=True) + 1e-30)])
