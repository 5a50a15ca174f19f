"""What a cache stores about its sources and runs stays correct when they are changed, copied or removed."""

import os
import shutil

import pytest

import seldkit
from seld_data.errors import SeldError
from support import NAMES, build_cache, find_file, make_noise, train_tiny_run, write_recording, write_wav


def read_stamps(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with two recordings in data/."""
    for seed, name in enumerate([NAMES[0], NAMES[6]]):
        write_recording(tmp_path / "project/data", name, 1.0, seed)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def convert_to_flac():
    write_wav(find_file("data", NAMES[0]).with_suffix(".flac"), make_noise(1, 9))
    next(find_file("data", NAMES[0]).parent.glob("*.wav")).unlink()


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write_wav(find_file(root, NAMES[0]), make_noise(1, 9)),
        lambda root: write_recording(root, NAMES[1], 1.0, 9),
        lambda root: convert_to_flac(),
    ],
    ids=["replaced", "added", "converted"],
)
def test_stated_setting_applies_only_to_its_audio(project, change):
    def cache_channels(settings=None):
        report = build_cache("data", "cache", settings=settings)
        return report.cache.entries[NAMES[0]].metadata.channels

    assert cache_channels({"audio.channels": "1,4,3,2"}) == cache_channels() == "1,4,3,2"
    change(project / "data")
    for _ in range(2):
        with pytest.raises(SeldError, match=r"is new or has changed since audio\.channels=1,4,3,2 was stated"):
            cache_channels()
    assert cache_channels({"audio.channels": "1,4,3,2"}) == cache_channels() == "1,4,3,2"
    assert cache_channels({"audio.channels": ""}) is None


def test_copied_cache_reads_the_copied_sources(project, monkeypatch):
    build_cache("data", "cache")
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy")))
    find_file("data", NAMES[6], "metadata").write_text("1,1,1,1,1,100\n")
    with pytest.raises(SeldError, match="the file has changed"):
        seldkit.open_cache("cache").labels(NAMES[6])
    assert build_cache("data", "cache").counts["computed"] == 1
    assert len(seldkit.open_cache(project / "cache").labels(NAMES[6])) > 1


def test_complete_read_only_cache_is_not_written(project, monkeypatch):
    build_cache("data", "cache")
    before = read_stamps(project)
    monkeypatch.setattr(os, "access", lambda path, mode, **options: mode != os.W_OK)  # root ignores permissions
    assert build_cache("data", "cache").counts["reused"] == 2
    assert read_stamps(project) == before


@pytest.mark.parametrize("corrupt", [os.unlink, lambda path: path.write_text("{")])
def test_prune_keeps_arrays_whose_digests_are_lost(project, corrupt):
    build_cache("data", "cache")
    for path in (project / "cache/digests").iterdir():
        corrupt(path)
    assert seldkit.prune_cache("cache") == {}
    assert build_cache("data", "cache").counts["computed"] == 0


def test_prune_keeps_the_arrays_of_a_moved_run_and_writes_nothing(project):
    train_tiny_run(build_cache("data", "cache"), "runs/first", settings={"validation": "none"})
    (project / "archive").mkdir()
    (project / "runs/first").rename("archive/first")
    write_wav(find_file("data", NAMES[0]), make_noise(1, 9))
    build_cache("data", "cache")
    before = read_stamps(project)
    assert seldkit.prune_cache("cache", drop=["mel"]) == {}
    assert read_stamps(project) == before
    shutil.rmtree("archive")
    assert seldkit.prune_cache("cache")
