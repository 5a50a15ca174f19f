"""The ADPIT loss and multi-ACCDOA decoding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from baselines import adpit_loss as plain_adpit_loss
from seld_data.events.reading import read_labels
from seld_trainer.accdoa import Targets, adpit_loss
from seld_trainer.decoding import average_outputs, decode


def test_loss_and_decoding_match_the_official_code(reference):
    golden = np.load(reference / "golden/adpit.npz")
    target = np.zeros((200, 3, 4, 13), np.float32)
    Targets(read_labels(next(reference.rglob("starss22/**/fold4_room8_mix003.csv")))).fill(
        target, golden["first_frame"]
    )
    assert adpit_loss(torch.tensor(golden["output"]), torch.tensor(target)).item() == pytest.approx(
        golden["loss"], 1e-5
    )
    events, lengths = decode(golden["output"], 0.5)
    actual = np.column_stack([events.frame, events.label, events.vectors * lengths[:, None]])
    np.testing.assert_allclose(sorted(actual.tolist()), sorted(golden["decoded"].tolist()), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_adpit_loss_is_the_minimum_over_all_assignments(seed):
    torch.manual_seed(seed)
    output, counts = torch.randn(2, 9, 3, 3, 4), torch.randint(4, (2, 9, 1, 1, 4))
    target = F.normalize(torch.randn(2, 9, 3, 3, 4), dim=3) * (torch.arange(3)[:, None, None] < counts)
    torch.testing.assert_close(adpit_loss(output, target), plain_adpit_loss(output, target))


def test_nan_distance_adds_no_loss():
    output, target = torch.zeros(2, 1, 3, 4, 1)
    output[..., 0, :], output[..., 3, :], target[:, 0, 0], target[:, 0, 3] = 1, 5, 1, torch.nan
    assert adpit_loss(output, target) == 0
    assert adpit_loss(output, target.nan_to_num(3)) == 1


def test_ensembles_match_tracks_before_averaging():
    left, front = [0, 0.9, 0], [0.9, 0, 0]
    outputs = [np.float32(tracks)[None, :, :, None] for tracks in ([left, left, front], [front, left, front])]
    events, lengths = decode(average_outputs(outputs, 0.5), 0.5)
    assert sorted(events.azimuth) == [0, 90]
    np.testing.assert_allclose(lengths, 0.9, rtol=1e-6)
