"""Fitting a model's input statistics on cached recordings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seld_data.cache import Cache
from seld_trainer.models.inputs import InputLayout
from seld_trainer.models.seld_model import SeldModel


def fit_input_statistics(model: SeldModel, cache: Cache, recordings: Sequence[str]) -> None:
    """Set the model's mean and standard deviation of every value in a row."""
    for input_name, (mean_buffer, deviation_buffer) in model.get_input_statistics().items():
        if names := model.layout.stacked if input_name == "audio" else [input_name]:
            mean, square = torch.cat([_compute_row_moments(model.layout, cache, recordings, name) for name in names], 1)
            deviation = (square - mean.square()).clamp(min=0).sqrt()
            deviation = deviation.where(deviation > 1e-3 * square.sqrt(), 1)  # a constant bin is not scaled
            mean_buffer.copy_(mean.float())
            deviation_buffer.copy_(deviation.float())


def _compute_row_moments(layout: InputLayout, cache: Cache, recordings: Sequence[str], name: str) -> Tensor:
    """Return the mean and the mean square as (2, ...). They are 0 and 1 for values that are never standardized."""
    feature = layout.features[name]
    row_count, sums = 0, torch.zeros(2, *layout.variants[name].shape, dtype=torch.float64)
    if not feature.standardise:
        return torch.stack([sums[0], sums[1] + 1])
    for recording in recordings:
        with cache.wrap_read_errors(recording, name):
            for chunk in cache.get_array_layout(recording, name).iter_chunks():
                rows = layout.stack_features({name: torch.from_numpy(chunk).float()[None]}, [name])[0]
                row_count, sums = row_count + len(rows), sums + torch.stack([rows.sum(0), rows.square_().sum(0)])
    for channel, kind in enumerate(feature.kinds):
        if kind in feature.unstandardized_kinds:
            sums[0, channel], sums[1, channel] = 0, row_count
    return sums / row_count
