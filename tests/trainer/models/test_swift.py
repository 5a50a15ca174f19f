"""swift's look loss, readout and class smoothing."""

import numpy as np
import pytest
import torch

from seld_trainer.decoding import compute_activity
from seld_trainer.models.swift import DirectionCorrection, compute_look_loss
from seld_trainer.outputs.smoothing import smooth_class_activity
from support import format_array_name


def test_look_loss_assigns_each_source_to_its_nearest_look():
    directions = torch.eye(3).view(1, 1, 3, 3)
    labels = torch.zeros(1, 1, 3, 4, 2)
    labels[0, 0, :2, :3, 0] = torch.tensor([[0.8, 0.6, 0], [0, 0.6, 0.8]])  # two sources of class 0
    labels[0, 0, 0, :, 1] = torch.tensor([0, 1, 0, torch.nan])
    logits = torch.zeros(1, 1, 3, 4, requires_grad=True)
    compute_look_loss(logits, directions, labels).backward()
    assert (logits.grad[0, 0, :, :2] < 0).tolist() == [[True, False], [False, True], [True, False]]


def test_smoothing_corrects_one_frame_and_preserves_onsets_and_other_directions():
    output = np.zeros((100, 3, 4, 3), np.float32)
    output[20:80, :, 0, 0] = 0.9  # class 0 in front
    output[50, :, 0, :2] = 0.1, 0.8  # misclassified as class 1 for one frame
    output[60, :, 1, 2] = 0.8  # a brief sound on the left
    lengths = compute_activity(smooth_class_activity(output, 15))[:, 0]
    assert np.flatnonzero(lengths[:, 0] > 0.35).tolist() == list(range(20, 80))
    assert lengths[:, 1].max() < 0.35 and lengths[60, 2] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(("frames", "classes"), [(1, 1), (7, 13), (30, 200)])
def test_smoothing_changes_no_direction_or_distance(frames, classes):
    output = np.random.default_rng(frames).uniform(-0.5, 0.5, (frames, 3, 4, classes)).astype(np.float32)
    smoothed = smooth_class_activity(output, 15)
    np.testing.assert_array_equal(smoothed[:, :, 3], output[:, :, 3])
    np.testing.assert_allclose(*(x[:, :, :3] / compute_activity(x)[:, :, None] for x in (smoothed, output)), atol=1e-5)
    assert compute_activity(smoothed).max() <= 1


def test_readout_preserves_the_azimuths_of_a_horizontal_array():
    torch.manual_seed(0)
    readout = DirectionCorrection(
        format_array_name([(0.02, 0.02, 0), (-0.02, 0.02, 0), (-0.02, -0.02, 0), (0.02, -0.02, 0)])
    )
    torch.nn.init.normal_(readout.correction.weight)
    before = torch.randn(2, 9, 3, 3) * torch.tensor([1, 1, 0])
    after = readout(before, torch.rand(2, 9, 3, 8), torch.randn(2, 9, 8, 3))
    torch.testing.assert_close(*(torch.atan2(each[..., 1], each[..., 0]) for each in (after, before)))
    assert after[..., 2].abs().mean() > 0.1
