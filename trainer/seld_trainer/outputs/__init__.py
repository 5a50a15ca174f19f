"""Output formats. Each defines targets, a loss and the matching decoding.

A recipe names one by registry name or as `module:Class`. To change the loss, override `MultiAccdoa.loss`.
"""

from seld_trainer.outputs.accdoa import Accdoa, MultiAccdoa
from seld_trainer.outputs.base import Output
from seld_trainer.outputs.track_wise import TrackWise

__all__ = ["Accdoa", "MultiAccdoa", "Output", "TrackWise"]
