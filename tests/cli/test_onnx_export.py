import json

import numpy as np
import pytest
import torch

import seldkit
from model_factory import build_test_model
from seld_data.errors import SeldError
from seld_pipeline.audio.blocks import MARGIN
from seld_trainer.inference.windows import ArraySource, predict_activations
from seldkit.onnx_export import WaveformModel, export_onnx
from support import make_noise


def make_windows(samples, window_size, lead_samples, hop_samples):
    padded = np.pad(samples, ((lead_samples, window_size), (0, 0)), constant_values=np.nan)
    starts = range(0, len(samples) // 2400 * 2400, hop_samples)
    return np.stack([padded[start : start + window_size] for start in starts])


def predict_with_numpy_features(model, samples):
    config = model.config
    rows = seldkit.extract(
        samples, config.features, config.get_feature_settings(), sample_rate=24_000, format=config.format
    )
    rows = {name: values.astype(config.variants[name].dtype) for name, values in rows.items()}
    return predict_activations(model, ArraySource(model.layout, rows))


@pytest.mark.parametrize(
    ("format", "features"),
    [("foa", "mel,iv,vqt"), ("mic", "mel,gcc,piv"), ("mic", "salsa_lite"), ("stereo", "mel,stereo_cues")],
)
def test_traced_front_end_matches_the_numpy_features(format, features):
    model = build_test_model("seldnet", format, clip=50, hop=0.6, **{format: features}).eval()
    samples, graph = make_noise(1.57)[:, : 2 if format == "stereo" else 4].copy(), WaveformModel(model)
    samples[6_000:] *= 1e-5  # below the floor of mel, for whole windows
    lead_samples = graph.plan.margin * 480 + MARGIN
    windows = torch.from_numpy(make_windows(samples, 24_000 + 2 * MARGIN, lead_samples, graph.plan.hop * 2400))
    with torch.no_grad():
        actual = graph(windows, graph(windows, torch.full(samples.shape[1:], -100.0))[1].amax(0))[0].flatten(0, 1)[:15]
    np.testing.assert_allclose(actual, predict_with_numpy_features(model, samples), atol=1e-3)


@pytest.mark.slow
def test_exported_graph_matches_seldkit_for_any_batch_size():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, samples = build_test_model("seldnet", clip=50).eval(), make_noise(2.57)
    samples[30_000:40_000] = 0  # where only an epsilon prevents 0 / 0
    content = export_onnx(model)
    assert b"seld_trainer/" not in content
    session = onnxruntime.InferenceSession(content)
    settings = json.loads(session.get_modelmeta().custom_metadata_map["seldkit"])
    windows = make_windows(samples, session.get_inputs()[0].shape[1], settings["lead_samples"], settings["hop_samples"])
    peak = {"recording_peak": session.run(["peak"], {"samples": windows})[0].max(0)}
    [activations], [first] = (session.run(["activations"], {"samples": w} | peak) for w in (windows, windows[:1]))
    np.testing.assert_allclose(np.concatenate(activations)[:25], predict_with_numpy_features(model, samples), atol=1e-3)
    np.testing.assert_allclose(first, activations[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "settings", "reason"),
    [
        ("swift-av", {}, "audio-visual"),
        ("seldnet", {"rotations": 4}, "rotations=4"),
        ("seldnet", {"foa": "salsa", "clip": 80}, "salsa cannot be exported"),
        ("swift-pretrained", {}, "tagger cannot be exported"),
        ("mixer", {"vqt.hop": 512}, "vqt.hop=512"),
    ],
)
def test_unsupported_model_is_rejected_with_the_reason(recipe, settings, reason):
    with pytest.raises(SeldError, match=reason):
        WaveformModel(build_test_model(recipe, **settings))
