"""Scoring a directory of predictions against labels or a manifest."""

import json

import pytest

from seld_data.errors import SeldError
from seld_trainer.event_files.directories import score_directories
from seld_trainer.scoring.tables import format_summary
from seldkit import report, score


def format_rows(frames, label=0):
    return "".join(f"{frame},{label},-40,10\n" for frame in frames)


def test_padding_is_scored_and_undeclared_short_frames_are_rejected(write_file):
    write_file("ref/a.csv", format_rows(range(10, 20)) + format_rows(range(30, 40), 1))
    write_file("ref/a.wav")
    write_file("padded/a.csv", format_rows(range(10, 20)) + format_rows(range(30, 200), 1))
    padded = score_directories("ref", "padded", classes="ab", count_label_frames=lambda path: 40)
    assert (
        padded.to_summary()["whole"]["macro"]["ER"] == 0
        and "past the end of the audio" in padded.list_score_caveats()[0]
    )
    assert "far past the last label" in score_directories("ref", "padded", classes="ab").list_score_caveats()[0]
    write_file("late/a.csv", format_rows(range(70, 80)))
    assert score_directories("ref", "late", classes="ab").get_official_metrics("macro")["F"] == 0
    write_file("short/a.csv", format_rows(range(50, 100)) + format_rows(range(150, 200), 1))
    for directories, option in ((("ref", "short"), "pred_frame_ms=20"), (("short", "ref"), "ref_frame_ms=20")):
        with pytest.raises(SeldError, match=option):
            score_directories(*directories, classes="ab")
    assert score_directories("ref", "short", classes="ab", pred_frame_ms=20).get_official_metrics("macro")["F"] == 1
    write_file("short/seldkit.toml", "frame_ms = 20")
    assert score_directories("short", "ref", classes="ab").get_official_metrics("macro")["F"] == 1


@pytest.mark.parametrize("left", ["pred/fold4_b.csv", "ref/foa/fold4_b.wav"])
def test_missing_label_file_is_an_error(write_file, left):
    for name in ("ref/labels/fold4_a.csv", "pred/fold4_a.csv", "pred/fold3_c.csv", "ref/foa/fold3_d.wav"):
        write_file(name, format_rows(range(5)))
    assert "1 of 2 prediction files have no labels" in score_directories("ref", "pred").list_score_caveats()[0]
    write_file(left)
    with pytest.raises(SeldError, match="no label file for fold4_b"):
        score_directories("ref", "pred")


def test_official_2025_scores(reference):
    directory = reference / "golden/stereo"
    golden = json.loads((directory / "scores_2025.json").read_text())
    scores = score_directories(directory / "labels", directory / "predictions", "2025")
    for average in ("macro", "micro"):
        assert {name: scores.get_official_metrics(average)[name] for name in golden[average]} == pytest.approx(
            golden[average]
        )
    assert scores.get_official_metrics("macro")["F_onscreen"] == pytest.approx(golden["macro_with_onscreen"]["F"])


@pytest.mark.parametrize("declared_for", ["labels", "audio"])
def test_declared_split_selects_scored_recordings(write_file, declared_for):
    for name in ("hall/a", "hall/b", "office/c"):
        write_file(f"ref/labels/{name}.csv", format_rows(range(5)))
        write_file(f"ref/audio/{name}.wav")
    write_file(f"ref/{declared_for}/hall/seldkit.toml", 'split = "test"')
    write_file("pred/a.csv", format_rows(range(5)))
    with pytest.raises(SeldError, match="no prediction file for b,"):
        score_directories("ref", "pred")
    write_file("pred/b.csv")
    assert [*score_directories("ref", "pred").references] == ["a", "b"]


def test_manifest_as_references(write_file):
    write_file("ref/a.csv", format_rows(range(25), 1))
    write_file("ref/all.csv", "file,frame,class,azimuth,elevation\nb.wav,0,dog,5,0\nc.wav,0,cat,9,0\nc.wav,1,cat,9,0\n")
    write_file("ref/doubtful.csv", "recording,class\n")
    listed = ["a,test,hall,a.wav,a.csv,20", "b,test,,b.wav,all.csv,", "c,test,,c.wav,all.csv,", "d,train,,d.wav,d.csv,"]
    head = ["# seldkit manifest,2", "# classes,dog,cat", "recording,split,room,foa,labels,frame_ms"]
    write_file("ref/manifest.csv", "\n".join(head + listed))
    for name in "abc":
        write_file(f"pred/{name}.csv", format_rows(range(5), 1))
    for ref in ("ref/manifest.csv", "ref"):
        scores = score_directories(ref, "pred")
        assert {name: len(reference_events) for name, reference_events in scores.references.items()} == {
            "a": 5,
            "b": 1,
            "c": 2,
        }
        assert (scores.classes, scores.rooms["a"]) == (("dog", "cat"), "hall")
    assert report("pred", ref="ref/manifest.csv").is_file()
    write_file("ref/a.wav")  # now it is a corpus, whose auxiliary tables are still not labels
    write_file("ref/all.csv").unlink()
    assert [*score_directories("ref", "pred", ref_frame_ms=20).references] == ["a"]


def test_default_metrics_depend_on_labels(write_file):
    submission = "frame,class,source,azimuth,distance,onscreen\n0,0,0,30,200,0\n"
    write_file("pred/a.csv", submission)
    write_file("flat/a.csv", "0,0,30,0\n")
    write_file("high/a.csv", "0,0,30,20\n")
    write_file("ref/a.csv", "0,0,0,30,0,200\n")
    assert score_directories("ref", "pred").year == "2023"
    for labels in (submission, "frame,class,azimuth,distance_m\n0,0,30,2\n"):
        write_file("ref/a.csv", labels)
        assert (score(ref="ref", pred="pred")["metrics"], score_directories("ref", "flat").year) == ("2025", "2023")
    with pytest.raises(SeldError, match="lack elevation"):
        score_directories("ref", "high")


@pytest.mark.parametrize("unknown", ["0", ""])
def test_a_label_without_a_distance_is_judged_by_angle(write_file, unknown):
    def write_distances(name, distances):
        rows = (f"{frame},0,0,30,{distance},0\n" for frame, distance in enumerate(distances))
        write_file(name, "frame,class,source,azimuth,distance,onscreen\n" + "".join(rows))

    write_distances("ref/a.csv", [200, unknown, 200, 200])
    write_distances("pred/a.csv", [300] * 4)
    scores = score_directories("ref", "pred", classes="a")
    metrics = scores.get_official_metrics("macro")
    assert (scores.year, metrics["F"], metrics["RDE"], metrics["distance_error_m"]) == ("2025", 1, 0.5, 1)
    assert "missing in 1 label row of a." in " ".join(scores.list_score_caveats())
    assert "1 recording," in format_summary(scores.to_summary())
    write_distances("ref/a.csv", [200, unknown, unknown, unknown])
    with pytest.raises(SeldError, match="labels of a lack them"):
        score_directories("ref", "pred", "2025", classes="a")
