import numpy as np
import pytest
import torch

from seld_data.cache import open_cache
from seld_trainer.data.cache_source import open_cache_source
from seld_trainer.data.clips import ClipReader, CropSampler
from seld_trainer.data.resident import ResidentClips, iter_device_batches
from seld_trainer.dataset import SeldDataset
from seld_trainer.devices import select_device
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.inputs import InputLayout, to_device
from seld_trainer.recipes.recipe import load_recipe
from support import NAMES


def open_reader(path, model, clip):
    cache = open_cache(path)
    config = ModelConfig.from_recipe(load_recipe(model, {"clip": clip}), "foa", cache.classes, False, cache.get_variant)
    return ClipReader(cache, InputLayout(config), NAMES)


def test_an_epoch_covers_every_frame(cache):
    reader = open_reader(cache, "seldnet", 85)
    sampler = CropSampler(reader, NAMES, seed=3)
    for epoch in range(20):
        crops = sampler.sample_epoch_crops(epoch)
        for name in NAMES:
            rows = {row for recording, start in crops if recording == name for row in range(start, start + 85)}
            assert rows == set(range(reader.count_label_frames(name) * 5))
    assert sampler.sample_epoch_crops(0) != sampler.sample_epoch_crops(1)


def test_training_clips_are_padded_like_prediction_windows(cache):
    reader = open_reader(cache, "mixer", 250)
    batch = reader.read_batch([(NAMES[0], 20)])
    for name, rows in open_cache_source(reader.cache, NAMES[0], reader.layout).read_window(20, 250).items():
        assert torch.equal(batch[name][0], rows)


@pytest.mark.parametrize("clip", [85, 83, 250], ids=["whole frames", "partial frame", "longer than recordings"])
def test_resident_and_prefetched_batches_equal_the_cached_rows(cache, clip):
    reader, device = open_reader(cache, "mixer", clip), select_device()
    resident, sampler = ResidentClips(reader, device), CropSampler(reader, NAMES, seed=0)
    prefetched, indices = (
        iter_device_batches(source.read_batch, sampler.iter_batches(4), device) for source in (reader, resident)
    )
    for _, crops in zip(range(12), sampler.iter_batches(4), strict=False):
        expected = to_device(reader.read_batch(crops), device)
        for actual in (next(prefetched), resident.gather_batch(next(indices))):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_the_dataset_in_a_data_loader(cache):
    opened = open_cache(cache)
    dataset = SeldDataset(opened, opened.split("train"), ["mel", "iv"], seconds=2)
    batch = next(iter(torch.utils.data.DataLoader(dataset, 4, num_workers=1)))
    name, start = dataset.crops[2]
    np.testing.assert_array_equal(batch["iv"][2], opened.read(name, "iv", start, start + 100))
    assert batch["target"].shape == (4, 20, 3, 4, 13)
