import json
import shutil

import numpy as np
import pytest
import soxr
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file

from seld_data.cache import open_cache
from seld_data.errors import SeldError
from seld_data.features import configure_feature
from seld_pipeline.audio.extract import extract
from seld_pipeline.extractor import resolve_variant
from support import invoke_cli, make_noise, write_wav

pytestmark = pytest.mark.slow  # importing the models of transformers takes seconds
transformers = pytest.importorskip("transformers")
WHISPER = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def wav2vec(tmp_path_factory):
    """Random weights. Before the first attention layer, each row depends on its own 25 ms alone."""
    directory = tmp_path_factory.mktemp("wav2vec")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(
        conv_dim=[8] * 7, num_conv_pos_embeddings=1, feat_extract_norm="layer", **sizes
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(directory)
    return directory


def extract_embeddings(samples, model, layer=-1):
    settings = {"encoder.model": str(model), "encoder.layer": layer}
    return extract(samples, ["encoder"], settings, sample_rate=24_000)["encoder"]


def test_whisper_is_cached_as_transformers_computes_it(tmp_path):
    if not isinstance(try_to_load_from_cache(WHISPER, "model.safetensors"), str):
        pytest.skip(f"{WHISPER} has not been downloaded")
    samples = make_noise(1.5)
    write_wav(tmp_path / "in/a.wav", samples, subtype="FLOAT")
    options = ["--features", "encoder", "--set", f"encoder.model={WHISPER}", "--workers", 1]
    invoke_cli("features", tmp_path / "in", "--cache", tmp_path / "cache", *options)
    mono = soxr.resample(np.pad(samples[:, 0], 48_000), 24_000, 16_000)
    preprocessor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER, local_files_only=True)
    model = transformers.WhisperModel.from_pretrained(WHISPER, local_files_only=True).encoder
    with torch.inference_mode():
        expected = model(**preprocessor(mono, sampling_rate=16_000, return_tensors="pt")).last_hidden_state[0, 100:175]
    np.testing.assert_allclose(open_cache(tmp_path / "cache").read("a", "encoder"), expected, atol=0.01, rtol=0.002)


def test_rows_stay_aligned_across_chunks(wav2vec):
    samples, state = make_noise(27.005), torch.get_rng_state()
    clicks = [0, 7, 1299, 1300, 1349]
    before = extract_embeddings(samples, wav2vec, layer=0)
    samples[np.array(clicks) * 480, 0] = 1
    rows = extract_embeddings(samples, wav2vec, layer=0)
    assert rows.shape == (1350, 16) and torch.equal(state, torch.get_rng_state())
    change = np.abs(rows - before).max(1)
    assert np.flatnonzero(change > change.max() / 20).tolist() == clicks


def test_key_depends_on_weights_and_missing_weights_raise(wav2vec, tmp_path):
    directory = shutil.copytree(wav2vec, tmp_path / "model")
    settings = {"encoder.model": str(directory)}
    before = resolve_variant(configure_feature("encoder", settings), settings)[0].key
    tensors = load_file(wav2vec / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "projection" not in k}, directory / "model.safetensors")
    assert resolve_variant(configure_feature("encoder", settings), settings)[0].key != before
    with pytest.raises(SeldError, match="lack feature_projection"):
        extract_embeddings(make_noise(0.1), directory)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(SeldError, match="never loaded"):
        extract_embeddings(make_noise(0.1), directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "trap.Config", "AutoModel": "trap.Model"}}, "Cannot load"),
        ({"conv_stride": [5, 2]}, "one frame every 20 ms"),
        ({"transformers_weights": "other.safetensors"}, "not an unquantised"),
        ({"num_hidden_layers": 0}, "layer must be from 0 to 0"),
    ],
)
def test_unsupported_models_raise_without_running_code(wav2vec, tmp_path, change, message):
    directory = shutil.copytree(wav2vec, tmp_path / "model")
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | change))
    (directory / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SeldError, match=message):
        extract_embeddings(make_noise(0.1), directory, layer=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["feature_extractor", "audio_processor"])
def test_nested_processor_config_is_loaded(wav2vec, tmp_path, key):
    directory = shutil.copytree(wav2vec, tmp_path / "model")
    preprocessor = directory / "preprocessor_config.json"
    (directory / "processor_config.json").write_text(json.dumps({key: json.loads(preprocessor.read_text())}))
    preprocessor.unlink()
    samples = make_noise(0.1)
    np.testing.assert_array_equal(extract_embeddings(samples, directory), extract_embeddings(samples, wav2vec))
