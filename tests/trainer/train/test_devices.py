"""Device selection, and the GPU code of the feature extractors on fake tensors."""

import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision

import seldkit
from fake_gpu import GPU, move_module, use_fake_gpu
from seld_data.devices import resolve_device_name
from seld_data.errors import SeldError
from seld_data.features import FEATURES, check_settings, configure_feature
from seld_pipeline.audio.arrays import TorchArrays
from seld_pipeline.audio.extract import iter_audio_feature_rows
from seld_pipeline.extractor import make_extractor, resolve_variant
from seld_pipeline.visual import extractors, yolox
from support import NAMES, find_file, make_noise, train_tiny_run

no_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="simulates a GPU")


@pytest.fixture(autouse=True)
def clear_gpu_variables(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        monkeypatch.delenv(name, raising=False)


def mock_torch(gpu_count=1, cuda="13.0", warning="", error="", capability=(7, 0)):
    """Return a mock of the torch module."""

    def is_available():
        if warning:
            warnings.warn(warning, stacklevel=1)
        return gpu_count > 0

    def init():
        raise RuntimeError(warning or "Found no NVIDIA driver on your system. Please check")

    def ones(size, device):
        if error:
            raise RuntimeError(error)
        return torch.ones(size)

    functions = {
        "device_count": gpu_count,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "X1",
    }
    module = SimpleNamespace(
        is_available=is_available, init=init, **{k: lambda *_, v=v: v for k, v in functions.items()}
    )
    return SimpleNamespace(cuda=module, ones=ones, version=SimpleNamespace(cuda=cuda), __version__="2.14")


OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (detections version 12040)."
NO_CODE = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be..."


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"gpu_count": 0, "warning": OLD_DRIVER}, "SLURM_JOB_GPUS=0.*driver is too old.*whl/cu126"),
        ({"gpu_count": 0, "cuda": None}, "built without CUDA"),
        ({"gpu_count": 0}, "nvidia-smi"),
        ({"error": NO_CODE}, r"no code for the X1 \(compute capability 7.0\).*'torch<2.15'.*whl/cu126"),
        ({"error": NO_CODE, "cuda": "12.6", "capability": (12, 0)}, r"force-reinstall torch torchvision\."),
        ({"error": "CUDA error: CUDA-capable device(s) is/are busy or unavailable"}, "busy or unavailable"),
    ],
)
def test_unusable_gpu_error_names_the_cause(monkeypatch, fault, message):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(SeldError, match=message):
        resolve_device_name("auto", mock_torch(**fault))
    assert resolve_device_name("cpu", mock_torch(**fault)) == "cpu"


def test_device_name_resolution(monkeypatch, caplog):
    assert [resolve_device_name(name, mock_torch(2)) for name in ("auto", "CUDA", "cuda:1")] == [
        "cuda:0",
        "cuda:0",
        "cuda:1",
    ]
    assert resolve_device_name("auto", mock_torch(0, warning=OLD_DRIVER)) == "cpu"
    assert "too old" in caplog.text
    for name, gpu_count in (("cuda", 0), ("cuda:2", 2), ("gpu", 1), ("cuda:-1", 1), ("cuda:01", 2), (None, 1)):
        with pytest.raises(SeldError, match=str(name)):
            resolve_device_name(name, mock_torch(gpu_count))
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device_name("auto", mock_torch(0)) == "cpu"


@no_gpu
@pytest.mark.slow
def test_every_interface_takes_the_device(run, corpus, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    calls = [
        partial(train_tiny_run, cache, tmp_path / "run"),
        partial(seldkit.score, tmp_path / "run"),
        partial(seldkit.predict, run, find_file(corpus, NAMES[0]), tmp_path / "out"),
    ]
    for call in calls:
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(SeldError, match="was given a GPU"):
            call()
        assert sorted(tmp_path.rglob("*")) == before
        assert call(device="cpu")


@no_gpu
@pytest.mark.parametrize("format", ["foa", "mic", "stereo"])
@pytest.mark.slow
def test_every_audio_extractor_runs_on_a_fake_gpu(format):
    settings = check_settings({"audio.array": "stereo"} if format == "stereo" else {"piv.shadow": True})
    names = [
        n
        for n, f in FEATURES.items()
        if f.source == "audio" and format in f.formats and n not in ("encoder", "tagger", "tagger_mic")
    ]
    audio_extractors = [make_extractor(*resolve_variant(configure_feature(name, settings), settings)) for name in names]
    devices = set()

    class FakeArrays(TorchArrays):
        def to_numpy(self, values, dtype):
            devices.add(values.device)
            return np.zeros(values.shape, dtype)

    samples = make_noise(0.5)[:, : 2 if format == "stereo" else 4]
    with use_fake_gpu() as patch:
        patch.setattr(torch.Tensor, "__bool__", lambda _: True)  # takes the branch for silence
        [parts] = iter_audio_feature_rows([samples], len(samples), audio_extractors, FakeArrays(GPU), "float16")
    assert [rows.shape for rows in parts] == [
        (len(samples) // e.variant.hop, *e.variant.shape) for e in audio_extractors
    ]
    assert devices == {GPU}


@no_gpu
@pytest.mark.slow
def test_the_video_extractors_run_on_a_fake_gpu(reference, monkeypatch):
    weights = reference / "data/weights/yolox_nano_coco_mmdet.safetensors"
    people = make_extractor(*resolve_variant(configure_feature("yolox", {}), {}, "zarr", weights))
    state, resnet = extractors.read_tensors(weights, torch), torchvision.models.resnet18().eval()
    with use_fake_gpu() as patch:
        # Fake tensors have no values, so the first cell is reported as a detection.
        patch.setattr(torch.Tensor, "nonzero", lambda _: np.zeros((1, 1), int))
        patch.setattr(extractors, "load_resnet", lambda *_: move_module(resnet))
        detector = yolox.Yolox({name: torch.empty_like(values) for name, values in state.items()}, GPU)
        images = torch.empty(2, 3, detector.size // 2, detector.size, device=GPU)
        boxes, scores = detector.predict_candidate_boxes(images, 0.1)
        detections = [torch.cat([boxes, scores[..., None]], -1)[0, :3]] * 2
        patch.setattr(extractors, "load_detector", lambda *_: lambda *_: detections)
        frames = extractors.FrameBatch([np.zeros((180, 360, 3), np.uint8)] * 2, GPU)
        embed = SimpleNamespace(weights="", settings={"weights": "", "views": 3})
        rows = [people(frames), extractors.ResNet.__call__(embed, frames)]
    assert [(values.device, values.shape[1:]) for values in rows] == [(GPU, people.variant.shape), (GPU, (3, 1000))]


@no_gpu
@pytest.mark.slow
def test_an_encoder_runs_on_a_fake_gpu():
    transformers = pytest.importorskip("transformers")
    from seld_pipeline.audio import encoder

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(conv_dim=[8] * 7, **sizes)).eval()
    prepare = transformers.Wav2Vec2FeatureExtractor()
    extractor = SimpleNamespace(weights="", settings={"layer": -1, "weights": ""}, device=GPU, context_rows=0)
    with use_fake_gpu() as patch:
        patch.setattr(encoder, "_load_hf_encoder", lambda *_: (move_module(model), prepare))
        patch.setattr(torch.Tensor, "__bool__", lambda _: False)  # whether a layer is dropped
        patch.setattr(torch.Tensor, "numpy", lambda rows: rows)
        rows = encoder.Embeddings.compute_chunk(extractor, make_noise(0.5), 20)
    assert (rows.device.type, rows.shape) == ("cpu", (20, 16))
