"""Stored paths are relative within a project."""

import pytest

from seld_data.storage.paths import PathCodec


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("data/a.wav", "../../data/a.wav"),
        ("runs/x/a", "a"),
        ("runs/x", "."),
        ("runs/x2", "../../runs/x2"),
        (".", "../.."),
    ],
)
@pytest.mark.parametrize("working_directory", ["project", "elsewhere"])
def test_path_in_the_project_follows_its_record(tmp_path, monkeypatch, working_directory, path, expected):
    (tmp_path / working_directory).mkdir()
    monkeypatch.chdir(tmp_path / working_directory)
    assert PathCodec(tmp_path / "project/runs/x").encode(str(tmp_path / "project" / path)) == expected
    (tmp_path / "copy" / path).mkdir(parents=True)
    assert PathCodec(tmp_path / "copy/runs/x").decode(expected) == str(tmp_path / "copy" / path)


def test_external_and_empty_paths_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("/datasets/starss", f"{tmp_path}2/data", ""):
        assert PathCodec("cache").encode(path) == PathCodec("other/cache").decode(path) == path


def test_record_that_moved_alone_finds_its_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert PathCodec("archive/2026/run").decode("../../data/a.wav") == str(tmp_path / "data/a.wav")
