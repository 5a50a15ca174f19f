import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import seldkit
from seld_cli.corpus_commands import locate as locate_command
from seld_data.corpus.recordings import apply_metadata
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_data.events.reading import read_labels
from seld_data.geometry import compute_angle, to_vectors
from seld_pipeline.executor import Executor
from seld_pipeline.locate.corpus import locate_corpus
from seld_pipeline.locate.steering import Microphone
from seld_pipeline.synth.encoding import encode_impulse_response
from support import format_array_name, make_noise, write_wav

SQUARE = ((0.04, 0.04, 0), (0.04, -0.04, 0), (-0.04, -0.04, 0), (-0.04, 0.04, 0))
TRAJECTORY = to_vectors(np.linspace(150, 210, 40), np.full(40, 10))  # through the back, where the azimuth wraps
DOOR = to_vectors(-40, 30)


def simulate_plane_wave(dry, direction, format, positions):
    if positions:
        leads = np.outer(np.fft.rfftfreq(len(dry), 1 / 24_000), np.array(positions) @ direction) / 343
        return np.fft.irfft(np.fft.rfft(dry)[:, None] * np.exp(2j * np.pi * leads), axis=0)
    response = encode_impulse_response(np.zeros(1, int), np.ones(1), direction[None]).reshape(2, 4, -1)[
        int(format == "mic")
    ]
    return np.column_stack([np.convolve(dry, taps, "same") for taps in response])


def write_field_recording(directory, format="foa", positions=()):
    """Moving footsteps for 4 s, an overlapping door, and a knock that is labeled during silence."""
    dry = (make_noise(4) * np.random.default_rng(1).random((400, 4)).repeat(240, 0) ** 3).T.reshape(4, 40, 2_400)
    audio = np.zeros((55, 2_400, len(positions) or 4))
    for frame in range(40):
        audio[frame] = simulate_plane_wave(dry[0, frame], TRAJECTORY[frame], format, positions)
        audio[frame] += simulate_plane_wave(dry[1, frame], DOOR, format, positions) * (15 <= frame < 25)
    write_wav(directory / "take.wav", np.concatenate(audio))
    (directory / "take.txt").write_text("0\t4\tfootsteps\n1.5\t2.5\tdoor\n5\t5.3\tknock\n")
    return load_corpus([directory], format)


@pytest.mark.parametrize(("format", "positions"), [("foa", ()), ("mic", ()), ("mic", SQUARE), ("mic", SQUARE[:2])])
def test_moving_and_overlapping_events_are_located(tmp_path, format, positions):
    corpus = write_field_recording(tmp_path / "field", format, positions)
    corpus = apply_metadata(
        corpus, {str(tmp_path / "field"): {"array": format_array_name(positions)} if positions else {}}
    )
    result = locate_corpus(corpus, tmp_path / "out", format, executor=Executor(0))
    [recording] = load_corpus([result.manifest]).recordings
    assert recording.get_path("audio", format) == str(tmp_path / "field/take.wav") and "estimated" in recording.labels
    events, fold = (
        read_labels(recording.labels),
        Microphone(format_array_name(positions) or format).fold_ambiguous_directions,
    )
    assert compute_angle(events[events.label == 6].vectors, fold(TRAJECTORY)).max() < 12
    assert compute_angle(events[events.label == 7].vectors, fold(DOOR)).max() < 10
    assert (result.events, [event.label for event in result.doubtful]) == (3, ["knock"])
    assert "take,knock,5.0,5.3" in result.table.read_text()


def test_corrected_labels_and_the_source_are_kept(tmp_path):
    corpus, out = write_field_recording(tmp_path / "field"), tmp_path / "out"
    locate_corpus(corpus, out, executor=Executor(0))
    (labels := out / "estimated-labels/take.csv").write_text("0,7,0,10,0\n")
    output = CliRunner().invoke(locate_command, [str(tmp_path / "field"), "-o", str(out)]).output
    assert f"Kept your corrections in {labels}" in output and "3 events in 1 file, 1 doubtful" in output
    assert "estimated-labels/take.csv,50,52,12\n" in (out / "doubtful.csv").read_text()
    with pytest.raises(SeldError, match="is an output of this command"):
        locate_corpus(load_corpus([out / "manifest.csv"]), out)
    locate_corpus(corpus, out, force=True, executor=Executor(0))
    assert len(read_labels(labels)) == 53
    with pytest.raises(SeldError, match="inside the source"):
        locate_corpus(corpus, tmp_path / "field/located")


def test_format_mismatch_raises(tmp_path):
    write_field_recording(tmp_path / "field", "mic")
    with pytest.raises(SeldError, match="sounds like four capsules"):
        locate_corpus(load_corpus([tmp_path / "field"]), tmp_path / "out", executor=Executor(0))


CORRECTION = "0,7,0,10,0\n"


def add_recording(root, name):
    """Half a second of a door, at a unique level so that no two recordings have the same audio."""
    level = 1 / (2 + len(list(root.glob("field/**/*.wav"))))
    write_wav(root / f"field/{name}.wav", level * simulate_plane_wave(make_noise(0.5)[:, 0], DOOR, "foa", ()))
    (root / f"field/{name}.txt").write_text("0\t0.4\tdoor\n")


def run_locate(root, force=False):
    """Run `locate_corpus`, and map each audio file to its label file in the manifest."""
    result = locate_corpus(load_corpus([root / "field"]), root / "out", force=force, executor=Executor(0))
    return {
        Path(r.foa).relative_to(root / "field").as_posix(): Path(r.labels)
        for r in load_manifest(result.manifest.parent)
    }


def load_manifest(out):
    return load_corpus([out / "manifest.csv"]).recordings


def test_corrections_survive_name_collisions_and_moves(tmp_path):
    add_recording(tmp_path, "train/kitchen/a")
    add_recording(tmp_path, "train/study/a")
    first = run_locate(tmp_path)
    (corrected := first["train/kitchen/a.wav"]).write_text(CORRECTION)
    written = first["train/study/a.wav"].stat().st_mtime_ns
    add_recording(tmp_path, "test/hall/a")
    add_recording(tmp_path, "test/hall/kitchen-a")  # whose id is the corrected file's name
    second = run_locate(tmp_path)
    assert first.items() < second.items() and len({*second.values()}) == 4
    assert first["train/study/a.wav"].stat().st_mtime_ns == written
    (tmp_path / "field/train/kitchen").rename(tmp_path / "field/test/pantry")
    assert run_locate(tmp_path)["test/pantry/a.wav"].read_text() == CORRECTION
    (tmp_path / "field/test/pantry/a.txt").write_text("0\t0.4\tknock\n")
    with pytest.raises(SeldError, match=r"pantry/a\.txt has changed"):
        load_manifest(tmp_path / "out")
    shutil.rmtree(tmp_path / "field/test/pantry")
    with pytest.raises(SeldError, match=f"{corrected.name} has your corrections, but its audio"):
        run_locate(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda root: (root / "field/a.txt").write_text("0\t0.4\tbell\n"),
        lambda root: add_recording(root, "a"),
        lambda root: (root / "field/seldkit.toml").write_text('order = "fuma"'),
    ],
    ids=["annotations", "audio", "order"],
)
def test_stale_labels_raise(tmp_path, change):
    add_recording(tmp_path, "a")
    labels = run_locate(tmp_path)["a.wav"]
    labels.write_text(CORRECTION)
    change(tmp_path)
    with pytest.raises(SeldError, match=r"locate.* again"):
        load_manifest(tmp_path / "out")
    with pytest.raises(SeldError, match=r"a\.csv has your corrections"):
        run_locate(tmp_path)
    assert labels.read_text() == CORRECTION


def test_changed_annotations_are_remeasured_and_deleted_ones_are_not(tmp_path):
    add_recording(tmp_path, "a")
    run_locate(tmp_path)
    (annotations := tmp_path / "field/a.txt").write_text("0\t0.4\tknock\n")
    assert {*read_labels(run_locate(tmp_path)["a.wav"]).label} == {12}
    annotations.unlink()
    (tmp_path / "field/a.wav").touch()
    assert run_locate(tmp_path)["a.wav"].name == "a.csv"
    [recording] = load_manifest((tmp_path / "out").rename(tmp_path / "moved"))
    assert recording.split == "train" and len(read_labels(recording.labels)) == 4


def test_edited_table_is_kept_and_unpaired_annotations_are_logged(tmp_path, caplog):
    add_recording(tmp_path, "a")
    (tmp_path / "field/Labels 1.txt").write_text("0\t0.4\tdoor\n")
    run_locate(tmp_path)
    assert "Skipped" in caplog.text and "Labels 1.txt" in caplog.text
    (table := tmp_path / "out/doubtful.csv").write_text("mine")
    with pytest.raises(SeldError, match=r"Make corrections in the files in .*estimated-labels"):
        run_locate(tmp_path)
    assert table.read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("stated", ["fuma", "a-format", "fuma-horizontal"])
def test_stated_order_is_remembered_for_its_audio_only(tmp_path, stated):
    def locate_field(order=None):
        settings = None if order is None else {"audio.order": order}
        seldkit.locate(tmp_path / "field", tmp_path / "out", settings=settings)
        return {recording.metadata.order for recording in load_manifest(tmp_path / "out")}, labels.read_text()

    add_recording(tmp_path, "a")
    write_wav(tmp_path / "field/unlabeled.wav", make_noise(0.5))
    labels = tmp_path / "out/estimated-labels/a.csv"
    expected = locate_field(stated)
    assert locate_field() == expected and expected[0] == {stated}
    labels.unlink()
    assert locate_field() == expected
    for name in "ba":  # added, then replaced
        add_recording(tmp_path, name)
        with pytest.raises(SeldError, match=f"{name}.wav is new or has changed since audio.order={stated}"):
            locate_field()
        locate_field(stated)
    orders, text = locate_field("")
    assert orders == {None} and text != expected[1]


def test_force_keeps_corrections_as_backups(tmp_path):
    add_recording(tmp_path, "a")
    (labels := run_locate(tmp_path)["a.wav"]).write_text(CORRECTION)
    for name in ("manifest.csv", "doubtful.csv"):
        (tmp_path / "out" / name).write_text("edited")
    run_locate(tmp_path, force=True)
    backups = {path.name: path.read_text() for path in tmp_path.rglob("*.bak")}
    assert backups == {"a.csv.bak": CORRECTION, "manifest.csv.bak": "edited", "doubtful.csv.bak": "edited"}
    assert labels.read_text() != CORRECTION


def test_correction_survives_an_edit_that_leaves_its_annotations_unchanged(tmp_path):
    add_recording(tmp_path, "a")
    run_locate(tmp_path)["a.wav"].write_text(CORRECTION)
    (tmp_path / "field/a.txt").write_text("0.000\t0.400\tdoor\r\n")
    assert run_locate(tmp_path)["a.wav"].read_text() == CORRECTION


def test_editing_a_shared_table_remeasures_only_the_changed_recording(tmp_path):
    rows = ["file,class,start,end"]
    for name in "ab":
        add_recording(tmp_path, name)
        (tmp_path / f"field/{name}.txt").unlink()
        rows.append(f"{name}.wav,door,0,0.4")
    (table := tmp_path / "field/events.csv").write_text("\n".join(rows))
    labels = run_locate(tmp_path)
    labels["b.wav"].write_text(CORRECTION)
    table.write_text("\n".join([rows[0], "a.wav,knock,0,0.2", *rows[1:]]))
    run_locate(tmp_path)
    assert labels["b.wav"].read_text() == CORRECTION and len(labels["a.wav"].read_text().splitlines()) == 6
