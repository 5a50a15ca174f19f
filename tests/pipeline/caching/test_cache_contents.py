import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import seldkit
from seld_data.cache import arrays, digests, open_cache
from seld_data.errors import SeldError
from seld_data.events.reading import read_labels
from seld_pipeline.caching.stage import CacheRequest, cache_features
from support import NAMES, find_file, invoke_cli, make_noise, read_cache_contents, run_command, write_wav

STORES = ["zarr", "hdf5"]


def run_features(source, cache, *options, status=0):
    result = invoke_cli("features", source, "--cache", cache, "--features", "mel,iv", "--json", *options, status=status)
    return tuple(json.loads(result.stdout).values())


@pytest.mark.parametrize("store", STORES)
def test_zarr_and_h5py_read_the_same_values(corpus, cache, tmp_path, store, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 20_000)
    run_features(corpus, tmp_path, "--store", store)
    written, reference = open_cache(tmp_path), open_cache(cache)
    assert written.recordings == NAMES
    for name in ("mel", "iv", "labels"):
        path = written.path(NAMES[3], name)
        rows = zarr.open(path, mode="r")[:] if store == "zarr" else h5py.File(path)["data"][:]
        np.testing.assert_array_equal(rows.astype(np.float32), reference.read(NAMES[3], name))
        np.testing.assert_array_equal(written.read(NAMES[3], name, 17, 140), rows[17:140].astype(np.float32))
    np.testing.assert_array_equal(
        written.labels(NAMES[3]).table, read_labels(find_file(corpus, NAMES[3], "metadata")).table
    )


def test_only_changed_recordings_are_recomputed(corpus_copy, tmp_path):
    cache = tmp_path / "cache"
    assert run_features(corpus_copy, cache) == (8, 0, 0)
    os.utime(find_file(corpus_copy, NAMES[0]))
    assert run_features(corpus_copy, cache) == (0, 8, 0)

    audio, before = find_file(corpus_copy, NAMES[1]), os.stat(find_file(corpus_copy, NAMES[1]))
    audio.write_bytes(audio.read_bytes()[:-8] + bytes(8))
    os.utime(audio, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SeldError, match=f"mel of {NAMES[1]} is not cached .* Run: `seldkit.cache_features"):
        open_cache(cache).read(NAMES[1], "mel")
    assert run_features(corpus_copy, cache) == (1, 7, 0)

    previous_contents = read_cache_contents(cache)
    find_file(corpus_copy, NAMES[2], "metadata").write_text("1,1,1,1,1\n")
    assert run_features(corpus_copy, cache) == (1, 7, 0)
    assert [Path(name).parent.name for name in read_cache_contents(cache).keys() - previous_contents.keys()] == [
        "labels"
    ]

    corpus_copy.rename(tmp_path / "moved")
    cache.rename(tmp_path / "moved cache")
    assert len(open_cache(tmp_path / "moved cache").labels(NAMES[2])) == 1  # as on a node without the corpus
    assert run_features(tmp_path / "moved", tmp_path / "moved cache") == (0, 8, 0)


def test_reading_writes_nothing_and_caching_saves_new_digests(corpus_copy, tmp_path, monkeypatch):
    run_features(corpus_copy, tmp_path / "cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    hashed_paths, hash_file = [], digests.hash_file_xxh3
    monkeypatch.setattr(digests, "hash_file_xxh3", lambda path: hashed_paths.append(path) or hash_file(path))
    os.chmod(find_file(corpus_copy, NAMES[0]), 0o444)
    paths_before = sorted(tmp_path.rglob("*"))
    assert len(open_cache(tmp_path / "cache").read(NAMES[0], "mel")) == 150
    assert len(hashed_paths) == 1
    assert sorted(tmp_path.rglob("*")) == paths_before
    assert run_features(corpus_copy, tmp_path / "cache") == (0, 8, 0)
    hashed_paths.clear()
    open_cache(tmp_path / "cache")
    assert not hashed_paths


@pytest.mark.slow
def test_edited_manifest_is_detected(corpus, tmp_path):
    invoke_cli("manifest", corpus, "-o", tmp_path / "m.csv")
    run_features(tmp_path / "m.csv", tmp_path / "cache", "--store", "hdf5", "--set", "labels.overrun=3")
    (tmp_path / "m.csv").write_text((tmp_path / "m.csv").read_text().replace(",train,3,1,", ",test,3,1,"))
    with pytest.raises(SeldError, match="have changed") as error:
        open_cache(tmp_path / "cache")
    assert eval(str(error.value).partition("Run: ")[2].strip("`"), {"seldkit": seldkit}).counts["computed"] == 0
    assert len(open_cache(tmp_path / "cache").split("test")) == 4


@pytest.mark.slow
def test_variants_of_one_feature_coexist(corpus, tmp_path):
    cache = tmp_path / "cache"  # pruning searches the parent directory for runs
    run_features(corpus, cache)
    with pytest.raises(SeldError, match=r"only with another value of bands\. Run: .*settings=\{'mel\.bands': 32\}"):
        open_cache(cache, settings={"mel.bands": 32}).read(NAMES[0], "mel")
    run_features(corpus, cache, "--set", "mel.bands=32")
    with pytest.raises(SeldError, match=r"mel\.bands=32 or mel\.bands=64"):
        open_cache(cache).read(NAMES[0], "mel")
    assert open_cache(cache, settings={"mel.bands": 64}).read(NAMES[0], "mel").shape == (150, 4, 64)
    assert "bands=32" in invoke_cli("cache", "info", cache).stdout
    assert "Would delete 0 items" in invoke_cli("cache", "prune", cache).stdout
    assert "Deleted 9 items" in invoke_cli("cache", "prune", cache, "--old-variants", "--yes").stdout
    assert run_features(corpus, cache, "--set", "mel.bands=32") == (0, 8, 0)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("corruption", ["truncate", "remove", "flip"])
@pytest.mark.slow
def test_corrupt_array_is_detected_and_repaired(corpus, tmp_path, store, corruption):
    run_features(corpus, tmp_path, "--store", store)
    clean, path = read_cache_contents(tmp_path), Path(open_cache(tmp_path).path(NAMES[4], "iv"))
    chunk = path / "c.0.0.0" if store == "zarr" else path
    content = chunk.read_bytes()
    chunk.unlink()
    if corruption != "remove":
        chunk.write_bytes(content[:-100] if corruption == "truncate" else content[:20_000] + b"harm" + content[20_004:])
    if corruption != "flip":
        with pytest.raises(SeldError, match=f"iv of {NAMES[4]} is .*: `seldkit.cache_features"):
            open_cache(tmp_path).read(NAMES[4], "iv")
    repair_option = ["--repair"] if corruption == "flip" else []
    assert NAMES[4] in invoke_cli("cache", "verify", tmp_path, *repair_option, status=1).stdout
    assert run_features(corpus, tmp_path, "--store", store) == (1, 7, 0)
    assert read_cache_contents(tmp_path) == clean
    invoke_cli("cache", "verify", tmp_path)


@pytest.mark.slow
def test_prune_defaults_to_dry_run_and_keeps_user_files(corpus_copy, tmp_path):
    cache = tmp_path / "cache"
    run_features(corpus_copy, cache)
    write_wav(find_file(corpus_copy, NAMES[0]), make_noise(3))
    run_features(corpus_copy, cache)
    user_files = [cache / "notes.txt", cache / "foa/mel/mine.zarr", cache / "staging/keep"]
    for path in user_files:
        path.write_text("mine")
    assert "Would delete 3 items" in invoke_cli("cache", "prune", "--cache", cache).stdout
    assert len(read_cache_contents(cache)) == 27
    invoke_cli("cache", "prune", cache, "--yes")
    assert len(read_cache_contents(cache)) == 24
    assert all(path.exists() for path in user_files)
    with pytest.raises(SeldError, match="no feature cache"):
        invoke_cli("cache", "prune", corpus_copy, "--yes")


@pytest.mark.slow
def test_invalid_recordings_are_reported_and_isolated(corpus_copy, tmp_path):
    find_file(corpus_copy, NAMES[0]).write_bytes(b"not audio" * 100)
    write_wav(find_file(corpus_copy, NAMES[1]), make_noise(0.05))
    write_wav(find_file(corpus_copy, NAMES[2]), make_noise(3)[:, :2])
    find_file(corpus_copy, NAMES[3], "metadata").write_text("1,13,0,0,0\n")
    find_file(corpus_copy, NAMES[4], "metadata").write_text("900,1,0,0,0\n")
    find_file(corpus_copy, NAMES[5]).unlink()
    result = run_command("features", corpus_copy, "--cache", tmp_path / "cache", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, {"computed": 2, "reused": 0, "failed": 6})
    causes = [
        "not readable audio",
        "shorter than",
        "2 channels",
        "class 13 is outside",
        "past the end",
        "no foa audio",
    ]
    for name, cause in zip(NAMES, causes, strict=False):
        assert any(name in line and cause in line for line in result.stderr.splitlines())
    assert "Traceback" not in result.stderr


def test_space_is_checked_before_starting(corpus, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SeldError, match="need about 2 MB"):
        run_features(corpus, tmp_path)
    assert not read_cache_contents(tmp_path)


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "seldkit-cache.json").write_text('{"version": 4}')
    with pytest.raises(SeldError, match="format version 4"):
        open_cache(tmp_path)


def test_file_replaced_after_planning_fails_only_its_recording(corpus_copy, tmp_path, monkeypatch):
    replaced_file = min(corpus_copy.glob("foa*/**/*.wav"))
    monkeypatch.setattr(
        "seld_pipeline.caching.stage.require_disk_space", lambda *_: write_wav(replaced_file, make_noise(1)[:, :2])
    )
    report = cache_features([corpus_copy], tmp_path / "cache", CacheRequest(features=["mel"]))
    assert report.counts == {"computed": len(NAMES) - 1, "reused": 0, "failed": 1}
    assert report.messages == [f"{replaced_file} changed while features were being cached. Repeat the command."]
