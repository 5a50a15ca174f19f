"""Baseline training: plain layers in eager torch, whole float32 files, and decoding one frame at a time."""

import itertools

import numpy as np
import torch

from baselines import adpit_loss
from plain_metrics import plain_macro
from seld_data.events import Events
from seld_data.geometry import compute_angle, to_angles
from seld_trainer.accdoa import Targets
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.runs.loading import get_model_config

CLIP = 250


def build_model(run, device):
    model = SeldModel(get_model_config(run)).to(device)
    return model, torch.optim.Adam(model.parameters())


def run_step(model, optimizer, inputs, target):
    optimizer.zero_grad()
    output = model.run_network(inputs)
    if isinstance(output, dict):  # track-wise, which has no baseline loss
        model.compute_prediction_loss(output, target).backward()
    else:
        adpit_loss(output, model.resample_labels(target, output.shape[1])).backward()
    optimizer.step()


def save_arrays(cache, recordings, directory):
    for recording in recordings:
        audio = np.concatenate([cache.read(recording, name) for name in ("mel", "iv")], 1)
        target = np.zeros((len(audio) // 5, 3, 4, len(cache.classes)), np.float32)
        Targets(cache.labels(recording)).fill(target, 0)
        np.save(directory / f"{recording}.npy", (audio - audio.mean(0)) / audio.std(0))
        np.save(directory / f"{recording}.target.npy", target)


def iter_batches(directory, recordings, size):
    """One epoch of (clip, channel, frame, bin) audio and its targets."""

    def iter_clips():
        for recording in recordings:
            audio, target = (np.load(directory / f"{recording}{part}.npy") for part in ("", ".target"))
            for start in range(0, len(audio) - CLIP + 1, CLIP):
                yield audio[start : start + CLIP].swapaxes(0, 1), target[start // 5 : (start + CLIP) // 5]

    clips = iter_clips()
    while batch := list(itertools.islice(clips, size)):
        yield [torch.from_numpy(np.array(part)) for part in zip(*batch, strict=True)]


def decode_output(output):
    rows = []
    for frame, label in zip(*np.nonzero((np.linalg.norm(output, axis=2) > 0.5).any(1)), strict=True):
        sources = []
        for track in output[frame, :, :, label]:
            if np.linalg.norm(track) > 0.5 and all(compute_angle(track, other) >= 15 for other in sources):
                sources.append(track)
        rows += [(frame, label, 0, *to_angles(source), 1) for source in sources]
    return Events(np.reshape(rows, (-1, 6)))


@torch.no_grad()
def run_validation(model, cache, recordings, directory):
    model.eval()
    pairs = []
    for recording in recordings:
        outputs = [
            model.run_network({"audio": audio.to(model.device)})
            for audio, _ in iter_batches(directory, [recording], 128)
        ]
        pairs.append((cache.labels(recording), decode_output(torch.cat(outputs).flatten(0, 1).cpu().numpy())))
    model.train()
    return plain_macro(pairs, len(cache.classes), "2023", whole=False)
