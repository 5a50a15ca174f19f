"""Converting directories of predictions to other forms."""

import pytest

from seld_data.errors import SeldError
from seld_data.provenance import Provenance
from seld_data.storage.protected_writer import PREDICTIONS, ProtectedWriter
from seld_trainer.event_files.directories import score_directories
from seld_trainer.event_files.export import export_predictions
from support import invoke_cli, make_noise, write_wav


def format_rows(frames, label=0):
    return "".join(f"{frame},{label},-40,10\n" for frame in frames)


def test_export_command(write_file, tmp_path):
    write_file("in/a.csv", "4,2,0,0.0,0.5,0.0,1.25\n")
    invoke_cli("export", tmp_path / "in", "-o", tmp_path / "out", "--form", "2024")
    assert (tmp_path / "out/predictions/a.csv").read_text() == "4,2,90,0,125\n"
    with pytest.raises(SeldError, match="originals are kept"):
        invoke_cli("export", tmp_path / "in", "-o", tmp_path / "in", "--form", "2023")


def test_export_preserves_ledger_provenance(write_file, tmp_path):
    label = write_file("ref/metadata/a.csv", format_rows(range(5)))
    ProtectedWriter(PREDICTIONS).write_text(
        tmp_path / "pred/a.csv", format_rows(range(4)), Provenance("w", chosen_on_test=True)
    )
    export_predictions(tmp_path / "pred", tmp_path / "ref/out", "baseline-2022")
    assert [path.name for path in (tmp_path / "ref/out/predictions").iterdir()] == ["a.csv"]
    (tmp_path / "ref/out").rename("renamed")
    assert score_directories("ref", "renamed/predictions").chosen_on_test
    (tmp_path / "renamed").rename("ref/out")
    summary = score_directories("ref", "ref/out").to_summary()
    assert summary["chosen_on_test"] and "chosen on the test fold" in repr(summary)
    with pytest.raises(SeldError, match="seldkit's predictions, not labels"):
        score_directories("ref/out", "pred")
    with pytest.raises(SeldError, match="never replaces"):
        export_predictions(tmp_path / "pred", label.parent, "2023", force=True)
    edited = write_file("ref/out/predictions/a.csv", format_rows(range(3)))
    with pytest.raises(SeldError, match="changed since"):
        export_predictions(tmp_path / "pred", edited.parents[1], "2023")
    assert (label.read_text(), edited.read_text()) == (format_rows(range(5)), format_rows(range(3)))
    export_predictions(tmp_path / "pred", edited.parents[1], "2023", force=True)
    assert edited.read_text() == format_rows(range(4))
    assert (tmp_path / "ref/out/a.csv.bak").read_text() == format_rows(range(3))
    assert [*edited.parent.iterdir()] == [edited]  # the official scorer reads every entry


def test_export_reads_class_names_and_positions_and_writes_labels(write_file, tmp_path):
    write_file("lists/classes.txt", "dog\ncat\n")
    write_file("lists/a.csv", "class,start,end,x,y,z\ncat,0,0.1,0,4,0\n")
    for form, file, text in (
        ("2024", "predictions/a.csv", "0,1,90,0,400\n"),
        ("labels-2024", "a.csv", "0,1,0,90,0,400\n"),
    ):
        export_predictions(tmp_path / "lists", tmp_path / "out", form)
        assert (tmp_path / "out" / file).read_text() == text
    assert score_directories("out", "lists").average_over_present_classes("whole")["F"] == 1


def test_export_rejects_directory_with_other_predictions(write_file, tmp_path):
    write_file("one/a.csv", format_rows(range(3)))
    write_file("two/b.csv", format_rows(range(3)))
    for _ in range(2):
        export_predictions(tmp_path / "one", tmp_path / "out", "2023")
    with pytest.raises(SeldError, match=r"other recordings \(a.csv\)"):
        export_predictions(tmp_path / "two", tmp_path / "out", "2023", force=True)
    (tmp_path / "out/predictions/a.csv").unlink()
    assert export_predictions(tmp_path / "two", tmp_path / "out", "2023") == 1


def write_prediction(path, weights, run="", recording=""):
    origin = Provenance(weights, data=recording, run=run, recording=recording)
    ProtectedWriter(PREDICTIONS).write_text(path, format_rows(range(len(weights))), origin)


@pytest.mark.parametrize("other", ["mixed/b.csv", "mixed/day2/b.csv"])
def test_predictions_of_two_runs_are_neither_exported_nor_scored_together(write_file, tmp_path, other):
    write_prediction(tmp_path / "mixed/a.csv", "first")
    write_prediction(tmp_path / other, "second")
    for name in "ab":
        write_file(f"ref/{name}.csv", format_rows(range(5)))
    with pytest.raises(SeldError, match="different runs"):
        export_predictions(tmp_path / "mixed", tmp_path / "out", "2023")
    with pytest.raises(SeldError, match="different runs"):
        score_directories("ref", "mixed")


def test_export_replaces_only_results_of_the_same_run_and_recording(tmp_path):
    def export_from(name, *origin):
        write_prediction(tmp_path / name / "a.csv", *origin)
        export_predictions(tmp_path / name, tmp_path / "out", "2023")

    export_from("early", "w", "run 1", "day 1")
    export_from("late", "ww", "run 1", "day 1")
    with pytest.raises(SeldError, match="another run"):
        export_from("run", "www", "run 2", "day 1")
    with pytest.raises(SeldError, match="another recording"):
        export_from("recording", "ww", "run 1", "day 2")
    assert (tmp_path / "out/predictions/a.csv").read_text() == format_rows(range(2))


@pytest.mark.parametrize(
    ("text", "form"), [("", "2023"), ("\r\n", "2024"), ("frame,class,source,azimuth,distance,onscreen\n", "2025")]
)
def test_export_without_events_logs_a_warning(write_file, tmp_path, caplog, text, form):
    write_file("in/a.csv", text)
    assert export_predictions(tmp_path / "in", tmp_path / "out", form) == 1
    assert "No event was detected" in caplog.text


def test_converted_labels_replace_a_different_file_only_with_a_backup(write_file, tmp_path):
    write_file("in/a.csv", format_rows(range(1)))
    for _ in range(2):
        export_predictions(tmp_path / "in", tmp_path / "labels", "labels-2022")
    assert [path.name for path in (tmp_path / "labels").iterdir()] == ["a.csv"]
    write_file("labels/a.csv", "corrected")
    with pytest.raises(SeldError, match="force"):
        export_predictions(tmp_path / "in", tmp_path / "labels", "labels-2022")
    export_predictions(tmp_path / "in", tmp_path / "labels", "labels-2022", force=True)
    assert (tmp_path / "labels/a.csv.bak").read_text() == "corrected"


@pytest.mark.parametrize("names", [("fold3_room1_mix001", "fold4_room2_mix001"), ("dev-train/a", "dev-test/b")])
def test_export_rejects_other_systems_predictions_of_several_splits(write_file, names):
    for name in names:
        write_file(f"in/{name}.csv", format_rows(range(3)))
    with pytest.raises(SeldError, match=r"splits test .* and train"):
        invoke_cli("export", "in", "-o", "out", "--form", "2023")
    invoke_cli("export", "in", "-o", "labels", "--form", "labels-2022")


@pytest.mark.slow
@pytest.mark.parametrize("directories", [("train/kitchen", "test/hall"), ("day1", "day2")])
def test_export_rejects_predicted_recordings_of_several_splits(run, write_file, tmp_path, directories):
    write_file("day1/seldkit.toml", 'split = "train"')
    write_file("day2/seldkit.toml", 'split = "test"')
    for seed, directory in enumerate(directories):
        write_wav(tmp_path / directory / f"take{seed}.wav", make_noise(1, seed))
        invoke_cli("predict", directory, "--run", run, "-o", "found")
    with pytest.raises(SeldError, match=r"splits test \(take1\) and train \(take0\)"):
        invoke_cli("export", "found", "-o", "out", "--form", "2023")
    invoke_cli("predict", directories[1], "--run", run, "-o", "tested")
    assert "1 file in" in invoke_cli("export", "tested", "-o", "out", "--form", "2023").stdout
