import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

from seld_data.cache import open_cache
from seld_data.errors import SeldError
from seld_data.features import check_settings, configure_feature, make_variant
from seld_data.geometry import to_panorama_position
from seld_data.provenance import hash_json
from seld_data.storage.weights import read_tensors
from seld_pipeline.extractor import make_extractor, resolve_variant
from seld_pipeline.visual.extractors import FrameBatch, iter_video_rows, load_detector
from seld_pipeline.visual.video import iter_frames
from seld_pipeline.visual.winograd import WinogradConv
from seld_pipeline.visual.yolox import Yolox
from seld_trainer.data.clips import ClipReader
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.inputs import InputLayout
from seld_trainer.recipes.recipe import load_recipe
from seld_trainer.runs.record import open_run
from support import NAMES, TINY, find_file, invoke_cli, write_video_file

CPU = torch.device("cpu")


@pytest.fixture
def nano(reference):
    return reference / "data/weights/yolox_nano_coco_mmdet.safetensors"


@pytest.fixture
def panorama(reference):
    return np.asarray(Image.open(reference / "golden/panorama.png").convert("RGB"))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    model, path = torchvision.models.resnet18(), tmp_path_factory.mktemp("resnet") / "resnet.pth"
    model(torch.randn(2, 3, 64, 64))  # so that batch norm has something to fold
    torch.save(model.state_dict(), path)
    return model.eval(), path


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "libx264"), ("mkv", "libx264"), ("webm", "libvpx")])
@pytest.mark.slow
def test_rows_are_sampled_by_timestamp(tmp_path, suffix, codec):
    def encode_index(index):
        bits = index >> np.arange(12) & 1
        return np.tile(np.uint8(bits * 255).repeat(4)[None, :, None], (24, 1, 3))

    path = write_video_file(tmp_path / f"a.{suffix}", map(encode_index, range(3000)), codec)
    for fps in (10, 0.4, 50):
        rows = [
            (p[8, 2::4, 0] > 127) @ 2 ** np.arange(12)
            for p, count in iter_frames(str(path), fps, 48, 24)
            for _ in range(count)
        ]
        exact = np.arange(len(rows)) / fps * 30000 / 1001
        assert abs(len(rows) - 100.1 * fps) <= 1
        assert (np.abs(exact - rows - 0.5) <= 0.52).all()  # Matroska rounds its timestamps to milliseconds


@torch.inference_mode()
def test_boxes_match_mmdets(reference, nano, panorama):
    golden = json.loads((reference / "golden/panorama_boxes.json").read_text())
    [detections] = load_detector(str(nano), "", "", CPU)(FrameBatch([panorama], CPU).images, 0.1)
    np.testing.assert_allclose(detections[:, :4], golden["boxes_xyxy"], atol=0.1)
    np.testing.assert_allclose(detections[:, 4], golden["scores"], atol=0.01)


def find_mmdet_config(size):
    return str(
        Path(pytest.importorskip("mmdet").__file__).parent / f".mim/configs/yolox/yolox_{size}_8xb8-300e_coco.py"
    )


@pytest.mark.slow
def test_tiny_with_random_weights_equals_mmdet():
    config = find_mmdet_config("tiny")
    from seld_pipeline.visual.mmdet_detector import build_model

    torch.manual_seed(0)
    model, x = build_model(config)[0], torch.rand(2, 3, 208, 416) * 255
    square = torch.nn.functional.pad(x, (0, 0, 0, 208), value=114)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
                module.bias.normal_(0, 0.3)
        model.train()(square)
        model.bbox_head.multi_level_conv_cls[0].bias[0] += 1
        classes, offsets, objectness = model.eval()(square)
        boxes, scores = Yolox(model.state_dict(), CPU).predict_candidate_boxes(x)
    classes, offsets, objectness = (
        torch.cat([m.flatten(2).mT for m in maps], 1) for maps in (classes, offsets, objectness)
    )
    priors = torch.cat(
        model.bbox_head.prior_generator.grid_priors([(52, 52), (26, 26), (13, 13)], device="cpu", with_stride=True)
    )
    in_image = priors[:, 1] < 208
    classes, offsets, objectness, priors = (m[..., in_image, :] for m in (classes, offsets, objectness, priors))
    torch.testing.assert_close(boxes, model.bbox_head._bbox_decode(priors, offsets), atol=0.05, rtol=1e-3)
    expected = objectness[..., 0].sigmoid() * classes[..., 0].sigmoid() * (classes.argmax(2) == 0)
    assert expected.any()
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)
    objectness = objectness[..., 0].sigmoid()
    for cell in objectness[expected > 0].topk(4).values - 1e-3:  # so few pass that most rows get no classes
        pruned = Yolox(model.state_dict(), CPU).predict_candidate_boxes(x, float(cell))[1]
        assert pruned.any()
        torch.testing.assert_close(pruned, expected * (objectness > cell), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_winograds_convolution_equals_the_direct_one(seed):
    torch.manual_seed(seed)
    count, inputs, outputs, height, width = torch.randint(1, 30, (5,)).tolist()
    x, weight, bias = (
        torch.randn(count, inputs, height, width),
        torch.randn(outputs, inputs, 3, 3),
        torch.randn(outputs),
    )
    direct = torch.nn.functional.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(WinogradConv(weight, bias)(x), direct, atol=2e-4 * float(direct.std()), rtol=0)


@torch.inference_mode()
@pytest.mark.slow
def test_mmdet_config_matches_builtin_detector(nano, panorama):
    images = FrameBatch([panorama], CPU).images
    expected, actual = (
        load_detector(str(nano), config, "", CPU)(images, 0.1)[0] for config in (find_mmdet_config("nano"), "")
    )
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)


def write_still_video(corpus, name, image, seconds):
    return write_video_file(corpus / "video_dev" / f"{name}.mp4", [image] * int(seconds * 5), rate=5)


@pytest.mark.slow
def test_audio_is_cached_despite_invalid_weights(corpus_copy, tmp_path):
    write_still_video(corpus_copy, NAMES[0], np.zeros((180, 360, 3), np.uint8), 1)
    save_file({"other": torch.zeros(3)}, tmp_path / "other.safetensors")
    (tmp_path / "junk.pth").write_text("junk")
    for name in ("absent.pth", "other.safetensors", "junk.pth"):
        options = ["--cache", tmp_path / "cache", "--model", "av-baseline", "--detector-weights", tmp_path / name]
        result = invoke_cli("features", corpus_copy, *options, status=1)
        assert name in result.stderr
        assert "1 failed" in result.stdout
    assert open_cache(tmp_path / "cache").read(NAMES[0], "ipd").shape == (300, 3, 257)


@pytest.mark.slow
def test_from_video_to_scores_and_overlay(corpus_copy, tmp_path, reference, nano, resnet, caplog):
    image = Image.new("RGB", (360, 180), (130, 130, 130))
    column, row = to_panorama_position(90, 0)
    image.paste(
        Image.open(reference / "data/person.jpg").resize((52, 72)), (int(column * 360) - 26, int(row * 180) - 36)
    )
    for name, seconds in {NAMES[0]: 3, NAMES[2]: 2, NAMES[4]: 4.6, NAMES[6]: 5.4}.items():
        write_still_video(corpus_copy, name, np.asarray(image), seconds)
    (corpus_copy / f"video_dev/{NAMES[1]}.mp4").write_text("not video")
    weight_options = ["--detector-weights", nano, "--resnet-weights", resnet[1]]
    features_command = [
        "features",
        corpus_copy,
        "--cache",
        tmp_path / "cache",
        "--model",
        "av-dsc-frame",
        "--video-fps",
        2,
        *weight_options,
    ]
    result = invoke_cli(*features_command, status=1)
    assert f"{NAMES[1]}.mp4 is not readable video" in result.stderr
    assert "7 computed, 0 reused, 1 failed" in result.stdout
    find_file(corpus_copy, NAMES[1], "video").unlink()
    invoke_cli(*features_command)

    cache = open_cache(tmp_path / "cache")
    vectors = cache.read(NAMES[0], "yolox")
    assert vectors.shape == (6, 2, 6, 37)
    assert (vectors[:, 0, 0].argmax(1) == 9).all() and not vectors[:, :, -1].any()
    first = next(iter_frames(cache.source(NAMES[0], "video"), 2))[0]
    normalized = torchvision.transforms.functional.normalize(
        torch.tensor(first).permute(2, 0, 1) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    )
    expected = resnet[0](normalized[None])[0].detach().numpy()
    error = np.linalg.norm(cache.read(NAMES[0], "resnet18")[0] - expected) / np.linalg.norm(expected)
    assert error < 1e-3
    config = ModelConfig.from_recipe(load_recipe("av-baseline"), "foa", cache.classes, get_variant=cache.get_variant)
    boxes = ClipReader(cache, InputLayout(config)).read_batch([(NAMES[2], 190), (NAMES[2], 200), (NAMES[3], 0)])[
        "boxes"
    ]
    assert boxes.flatten(1).any(1).tolist() == [True, False, False]

    for model in ("av-dsc-frame", "av-baseline"):
        invoke_cli("train", "--model", model, "--cache", tmp_path / "cache", "--out", tmp_path / model, *TINY)
    assert sorted((run := open_run(tmp_path / model)).training + run.validation) == NAMES[:6:2]
    run_options = ["--run", tmp_path / "av-dsc-frame", "--run", tmp_path / "av-baseline", "--set", "threshold=0.05"]
    assert json.loads(invoke_cli("score", *run_options, "--json").stdout)["recordings"] == 2
    assert re.search(r"have no video are left out of training: \w+, \w+, \w+\.", caplog.text)
    assert f"end before their audio have their features padded with zeros: {NAMES[2]}." in caplog.text
    assert re.search(f"have no video are scored .*: {NAMES[7]}", caplog.text)

    predict = ["predict", *run_options, find_file(corpus_copy, NAMES[6]), "-o", tmp_path / "out", *weight_options]
    with pytest.raises(SeldError, match="--video"):
        invoke_cli(*predict)
    invoke_cli(*predict, "--video", corpus_copy, "--overlay")
    [scored] = tmp_path.glob(f"av-dsc-frame/ensemble*/predictions/{NAMES[6]}.csv")
    assert (tmp_path / f"out/{NAMES[6]}.csv").read_text() == scored.read_text() != ""
    assert sum(count for _, count in iter_frames(str(tmp_path / f"out/{NAMES[6]}.overlay.mp4"), 10)) == 54


@pytest.mark.slow
def test_a_larger_detection_size_finds_a_small_person(tmp_path, reference, nano):
    image = Image.new("RGB", (1920, 960), (130, 130, 130))
    image.paste(Image.open(reference / "data/person.jpg").resize((44, 60)), (458, 450))
    path = str(write_video_file(tmp_path / "far.mp4", [np.asarray(image)], rate=10))

    def detect_best_box(size):
        settings = check_settings({"yolox.size": size})
        extractor = make_extractor(*resolve_variant(configure_feature("boxes", settings), settings, given=nano))
        return next(iter_video_rows(path, [extractor], CPU))[0][0, 0]

    small, large = detect_best_box(416), detect_best_box(1280)
    assert large[4] > 0.3 and not small.any()
    np.testing.assert_allclose((large[:2] + large[2:4]) / 2, [90, 90], atol=2)


def test_the_default_detection_size_keeps_the_released_key():
    variant = make_variant("yolox", {"yolox.size": 416}, weights="w")
    assert variant.key == hash_json("yolox", {"fps": 10.0, "config": "", "weights": "w"}, 1)
    assert variant.key != make_variant("yolox", {"yolox.size": 448}, weights="w").key


@pytest.mark.slow
def test_a_checkpoint_with_mmengines_history_gives_its_tensors_and_runs_nothing(tmp_path, monkeypatch):
    logging = pytest.importorskip("mmengine.logging")
    hub = logging.MessageHub("history")
    hub.update_scalar("train/loss", 0.5)
    hub.update_info("best", np.float64(0.3))
    content = {"meta": {"epoch": 3}, "message_hub": hub.state_dict(), "state_dict": {"w": torch.ones(2)}}
    torch.save(content, tmp_path / "zip.pth")
    torch.save(content, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(content | {"trap": Trap()}, tmp_path / "trap.pth")
    monkeypatch.setattr(logging.HistoryBuffer, "__setstate__", None)
    allowed = set(torch.serialization.get_safe_globals())
    for name in ("zip.pth", "legacy.pth"):
        assert read_tensors(tmp_path / name, torch)["w"].tolist() == [1, 1]
    with pytest.raises(SeldError, match="never run"):
        read_tensors(tmp_path / "trap.pth", torch)
    assert not (tmp_path / "ran").exists() and set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.slow
def test_the_unzipped_layout_gives_the_same_tensors_and_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3).half())
    state = layers.to(memory_format=torch.channels_last).state_dict(keep_vars=True)
    state["view"] = torch.rand(4, 5)[1:, ::2]
    path = tmp_path / "published.pth"
    for content in (state, {"meta": {"trap": Trap()}, "state_dict": state}):
        torch.save(content, path, _use_new_zipfile_serialization=False)
        torch.testing.assert_close(read_tensors(path, torch), dict(state), rtol=0, atol=0)
    assert not (tmp_path / "ran").exists()
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(SeldError, match="damaged"):
            read_tensors(path, torch)


def test_a_person_on_the_seam_has_one_whole_box(tmp_path, reference, nano):
    image = Image.new("RGB", (720, 360), (130, 130, 130))
    for left in (-46, 720 - 46):
        image.paste(Image.open(reference / "data/person.jpg").resize((104, 144)), (left, 108))
    path = str(
        write_video_file(tmp_path / "behind.mp4", [np.asarray(image), np.full((360, 720, 3), 130, "u1")], rate=10)
    )
    settings = check_settings({"yolox.wrap": True})
    extractor = make_extractor(*resolve_variant(configure_feature("boxes", settings), settings, given=nano))
    boxes, empty_boxes = next(iter_video_rows(path, [extractor], CPU))[0]
    [(left, _, right, _, _)] = boxes[boxes[:, 4] > 0.3]
    assert ((left + right) / 2 + 180) % 360 == pytest.approx(183, abs=6) and right - left > 35 and not empty_boxes.any()


def test_the_papers_recipes_keep_the_papers_detection():
    assert load_recipe("av-baseline").get_required_feature_settings("foa").items() >= {
        ("yolox.size", 416),
        ("yolox.wrap", False),
    }
    assert load_recipe("swift-av").get_required_feature_settings("foa")["yolox.wrap"]
