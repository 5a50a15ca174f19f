"""Models built without a cache, for the tests of the trainer."""

import torch

from seld_trainer.models.config import ModelConfig
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.recipe import load_recipe

CPU = torch.device("cpu")


def build_test_model(model, format="foa", distance=False, classes=13, **settings):
    """`classes` is a number, or their names."""
    recipe = load_recipe(str(model), settings)
    recipe.validate_settings(format)
    names = [f"class {index}" for index in range(classes)] if isinstance(classes, int) else classes
    return SeldModel(ModelConfig.from_recipe(recipe, format, names, distance))


def make_random_labels(clips, frames, classes, seed=0):
    """(clip, frame, track, axis, class), with up to three sources of each class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randn(clips, frames, 3, 4, classes, generator=generator)
    labels[:, :, :, :3] /= labels[:, :, :, :3].norm(dim=3, keepdim=True)
    labels[:, :, :, 3].abs_()
    counts = torch.randint(-3, 4, (clips, frames, 1, 1, classes), generator=generator)
    return labels * (torch.arange(3)[:, None, None] < counts)
