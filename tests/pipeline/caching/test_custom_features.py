"""Custom features: their declaration, and caching them with each executor."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seld_data.cache import open_cache
from seld_data.errors import SeldError
from seld_data.features import Variant, make_variant
from seld_data.migrations.variants import migrate_variant_record
from seld_pipeline.audio.extract import extract
from seld_pipeline.caching.stage import CacheRequest, cache_features
from seld_pipeline.executor import Executor
from seld_pipeline.extractor import make_extractor
from support import invoke_cli, make_noise, read_cache_contents, write_video_file, write_wav

CODE = """
import numpy as np
from seld_data.features import Feature

class Smooth(Feature):
    hop, piece, context, dtype = 240, 0.37, 0.01, "float32"
    defaults = {"gain": 1.0}
    shape = (4,)

    def compute(self, data):
        rows = (np.roll(data, 240, 0) + np.roll(data, -240, 0))[::240] * self.settings["gain"]
        data[:] = 0
        return rows

class Color(Feature):
    source, shape = "video", (3,)

    def compute(self, data):
        return data.mean((1, 2))
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    yield tmp_path / "mine.py"
    sys.modules.pop("mine", None)


def compute_expected_rows(samples):
    padded = np.pad(samples[: len(samples) // 240 * 240 + 1], ((240, 240), (0, 0)))
    return (padded[:-480] + padded[480:])[::240][: len(samples) // 240]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(2_400, 130_000))
def test_chunked_result_equals_unchunked_result(module, length):
    samples = make_noise(5.5)[:length]
    rows = extract(samples, ["mine:Smooth", "waveform"], {"mine:Smooth.gain": 2}, sample_rate=24_000)
    np.testing.assert_array_equal(rows["mine:Smooth"], 2 * compute_expected_rows(samples))
    np.testing.assert_array_equal(rows["waveform"][-1, :, 0], samples[(length // 480 - 1) * 480])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def compute(self, data): return data", r"mine:Bad.compute returned the shape .* \(22, 4\) is needed"),
        ("def compute(self, data): pass", "mine:Bad.compute must return an array of real"),
        ("def compute(self, data): return data[::240] * 1j", "returned complex"),
        ("def compute(self, data): return data[::240] * np.nan", "mine:Bad gave NaN"),
        ("dtype = 'float16'; defaults = {'gain': 1e9}", "mine:Bad gave .* overflows float16"),
        ("def compute(self, data): return {}['key']", r"mine:Bad raised KeyError in .*mine.py, line 22"),
        ("hop = 512", "mine:Bad: its hop must divide"),
        ("shape = [4]", "its shape must be a tuple"),
        ("kinds = ('db',)", "its kinds must give"),
        ("defaults = {'order': 2}", "its defaults must have plain names"),
        ("compute = Feature.compute", "compute.* is missing"),
    ],
)
def test_errors_name_the_class(module, tmp_path, body, message):
    module.write_text(f"{CODE}\nclass Bad(Smooth):\n    {body}\n")
    write_wav(tmp_path / "in/a.wav", make_noise(0.2))
    with pytest.raises(SeldError, match=message):
        report = cache_features([tmp_path / "in"], tmp_path / "cache", CacheRequest(features=["mine:Bad"]), Executor(0))
        raise SeldError(*report.messages)


@pytest.mark.slow
def test_every_executor_gives_the_same_cache(module, tmp_path, monkeypatch):
    from distributed import LocalCluster

    for seed in range(2):
        write_wav(tmp_path / f"in/{seed}.wav", make_noise(1, seed), subtype="FLOAT")

    def fill_cache(name, executor, shard=(0, 1)):
        request = CacheRequest(features=["mine:Smooth"], shard=shard)
        assert not cache_features([tmp_path / "in"], tmp_path / name, request, executor).failures
        return read_cache_contents(tmp_path / name)

    expected = fill_cache("here", Executor(0))
    np.testing.assert_array_equal(
        open_cache(tmp_path / "here").read("1", "mine:Smooth"), compute_expected_rows(make_noise(1, 1))
    )
    assert fill_cache("forked", Executor(2)) == expected
    assert fill_cache("shards", Executor(0), (0, 2)) != expected == fill_cache("shards", Executor(0), (1, 2))
    with monkeypatch.context() as patch:
        patch.setattr("torch.cuda.is_initialized", lambda: True)  # so workers are spawned
        assert fill_cache("spawned", Executor(1)) == expected
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "in")
        (tmp_path / "in/mine.py").write_text("raise ValueError('another module of the same name')")
        cluster = LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster:
        assert fill_cache("cluster", Executor(scheduler=cluster.scheduler_address)) == expected


def test_worker_rejects_changed_code(module, tmp_path):
    variant = replace(make_variant("mine:Smooth", {}), import_path=str(tmp_path / "on another machine"))
    module.write_text(f"# A comment changes nothing.\n{CODE}")
    assert make_extractor(variant).name == "mine:Smooth"
    module.write_text(CODE.replace("-240", "-120"))
    assert make_variant("mine:Smooth", {}).key != variant.key
    with pytest.raises(SeldError, match=r"code of mine:Smooth .* differs"):
        make_extractor(variant)


@pytest.mark.slow
def test_cache_is_read_and_maintained_without_the_custom_code(module, tmp_path):
    write_wav(tmp_path / "in/a.wav", make_noise(1))
    write_video_file(
        tmp_path / "in/a.mp4", [np.full((32, 64, 3), 10 * index, np.uint8) for index in range(10)], rate=10
    )
    invoke_cli("features", tmp_path / "in", "--cache", "cache", "--features", "mine:Smooth,mine:Color")
    before = read_cache_contents("cache")
    module.unlink()
    del sys.modules["mine"]
    assert "mine:Smooth" in invoke_cli("cache", "info", "--cache", "cache").stdout
    invoke_cli("cache", "verify", "--cache", "cache")
    invoke_cli("cache", "prune", "--cache", "cache", "--yes")
    assert read_cache_contents("cache") == before and len(before) == 2
    np.testing.assert_allclose(open_cache("cache").read("a", "mine:Color")[:, 1], np.arange(10) * 10, atol=3)


@pytest.mark.parametrize("name", ["vqt", "boxes", "resnet18", "labels", "mine:Smooth", "mine:Color"])
def test_a_variant_is_described_by_its_record_and_reproduced_by_its_overrides(module, name):
    variant = make_variant(name, {"vqt.hop": 512, "video.fps": 2.0, "resnet18.views": 16, "mine:Smooth.gain": 3.0})
    record = json.loads(json.dumps(variant.to_record()))
    assert Variant.from_record(record) == variant == make_variant(name, variant.to_overrides())
    assert variant.feature.list_code_files() == []
    if ":" not in name:
        format_1_record = {key: record[key] for key in ("name", "settings", "version", "store")}
        assert Variant.from_record(migrate_variant_record(format_1_record)[0]) == variant


def test_directories_are_safe_and_distinct():
    names = ["a.b:C", "a_b:C", "a.b:c", "../..", "mel", "MEL", "ü:" + "x" * 300]
    directories = [Variant(name, {}, 1, source="audio").directory.lower() for name in names]
    assert len({*directories}) == len(names)
    assert all(
        directory.isascii() and len(directory) < 80 and not {*directory} & {*"./\\:"} for directory in directories
    )


@pytest.mark.slow
def test_example_feature_swaps_consistently_with_its_audio(module, tmp_path):
    import torch

    from seld_data.features import Moves, find_feature
    from seld_data.geometry import get_symmetries

    shutil.copy(Path(__file__).parents[3] / "examples/own_feature.py", module)
    samples, name = make_noise(0.3), "mine:Beams"
    transformed_samples = [samples @ symmetry.get_channel_matrix("foa").T for symmetry in get_symmetries("foa")]
    rows = torch.tensor(np.array([extract(moved, [name], sample_rate=24_000)[name] for moved in transformed_samples]))
    swapped = find_feature(name).swapped(rows[:1].expand_as(rows), Moves("foa", torch.arange(16)))
    torch.testing.assert_close(swapped, rows, atol=0.01, rtol=0)
