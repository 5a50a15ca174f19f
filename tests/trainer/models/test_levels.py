"""With `relative_level`, a result does not depend on the recording's gain."""

import numpy as np
import pytest
import torch

from model_factory import build_test_model
from seld_data.cache import open_cache
from seld_data.errors import SeldError
from seld_pipeline.audio.extract import extract
from seld_trainer.data.statistics import fit_input_statistics
from seld_trainer.recipes.recipe import load_recipe
from support import NAMES, make_noise


def compute_inputs(model, decibels, seed=0):
    rng = np.random.default_rng(seed)
    source = make_noise(2, seed)[:, :1] * rng.uniform(-1, 1, 4) * np.linspace(0.1, 1, 48_000)[:, None]
    samples = (source + 0.1 * make_noise(2, seed + 1)) * 10 ** (decibels / 20)
    samples = samples[:, :2] if model.config.format == "stereo" else samples
    settings = {key: value for key, value in model.config.get_feature_settings().items() if key != "audio.array"}
    rows = extract(samples, model.layout.audio, settings, sample_rate=24_000, format=model.config.format)
    return model.prepare_inputs({name: torch.tensor(values)[None] for name, values in rows.items()})


@pytest.mark.parametrize(
    ("name", "format"), [("swift", "foa"), ("swift", "mic"), ("swift", "stereo"), ("conformer", "mic")]
)
def test_relative_level_makes_inputs_independent_of_gain(name, format):
    model = build_test_model(name, format, clip=100, hop=0)
    for decibels in (-30, 15):
        torch.testing.assert_close(compute_inputs(model, decibels), compute_inputs(model, 0), atol=5e-3, rtol=0)


def test_relative_level_normalizes_magnitudes_and_samples_and_is_off_for_paper_recipes():
    normalized = build_test_model("dsc", foa="magnitude,ipd,waveform", clip=200, hop=0, relative_level=True)
    quiet, reference = (compute_inputs(normalized, decibels) for decibels in (-30, 0))
    torch.testing.assert_close(quiet["audio"][:, :4], reference["audio"][:, :4], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(quiet["waveform"], reference["waveform"], atol=1e-3, rtol=1e-3)
    assert all(values.isfinite().all() for values in compute_inputs(normalized, -np.inf).values())

    paper = build_test_model("seldnet", clip=100)
    assert (compute_inputs(paper, 0)["audio"] - compute_inputs(paper, -30)["audio"])[:, :4].mean() == pytest.approx(
        30, abs=0.01
    )


def test_statistics_are_computed_after_level_normalization(cache):
    model = build_test_model("seldnet", clip=100, relative_level=True)
    fit_input_statistics(model, open_cache(cache), NAMES[:2])
    rows = {name: torch.tensor(open_cache(cache).read(NAMES[0], name)).float()[None] for name in ("mel", "iv")}
    assert model.prepare_inputs(rows)["audio"][:, :4].mean().abs() < 0.5


def test_relative_level_rejects_a_feature_without_kinds():
    with pytest.raises(SeldError, match="'relative_level': False"):
        load_recipe(
            "seldnet", {"foa": "mel,encoder", "encoder.model": "any", "relative_level": True}
        ).validate_settings("foa")
