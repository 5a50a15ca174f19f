"""Labels as annotation tools export them, and corpora as they are released."""

from pathlib import Path

import numpy as np
import pytest

import seldkit
from seld_data.array_tables import parse_array_specification
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_data.microphones import get_capsule_positions
from seld_pipeline.reading import read_recording_labels
from support import build_cache, create_empty_files, make_noise, write_wav

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\t"
DOOR, SPEECH = 7, 0


def read_corpus_labels():
    """The (frame, class) rows of each labeled recording in the directory "in"."""
    corpus = load_corpus(["in"])
    events = {r.id: read_recording_labels(r, corpus.classes, directions=False) for r in corpus.recordings if r.labels}
    assert not corpus.notes
    return {name: table.table[:, :2].astype(int).tolist() for name, table in events.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0.100000\t0.100000\tdoor\n0.55\t0.55\tfemale speech\n\\\t100\t200\n"),
        ("a.csv", "class,start,end\ndoor,0.19,0.19\nfemale speech,0.5,0.6\n"),
        ("a.txt", "class,start,end\ndoor,0.1,0.2\nfemale speech,0.5,0.6\n"),
        ("a.txt", "0.1 0.2 door\n0.5   0.6   Female speech\n"),
        ("a.txt", "class start end azimuth elevation\ndoor 0.1 0.2 5 5\nfemale speech 0.5 0.6 5 5\n"),
        (
            "a.Table.1.selections.txt",
            f"{RAVEN}Annotation\n1\tWaveform 1\t1\t0.1\t0.2\tdoor\n2\tWaveform 1\t1\t0.5\t0.6\tfemale speech\n"
            "1\tSpectrogram 1\t1\t0.1\t0.2\tdoor\n",
        ),
        ("a.csv", f"{RAVEN}Annotation\tClass\n1\tS\t1\t0.1\t0.2\tloud\tdoor\n2\tS\t1\t0.5\t0.6\t\tfemale speech\n"),
        (
            "a.BirdNET.selection.table.txt",
            f"{RAVEN}Common Name\tBegin Path\n1\tS\t1\t0.1\t0.2\tdoor\tC:\\a.wav\n2\tS\t1\t.5\t.6\t0\tC:\\a.wav\n",
        ),
    ],
)
def test_event_lists_are_found_and_read(write_file, name, text):
    write_file("in/a.wav")
    write_file(f"in/{name}", text)
    write_file("in/README.txt", "Each label has a start and an end.\n")
    assert read_corpus_labels() == {"a": [[1, DOOR], [5, SPEECH]]}


@pytest.mark.parametrize(
    "tables",
    [
        {"events.tsv": "filename\tonset\toffset\tevent_label\nc.wav\nb.wav\t0.5\t0.6\t0\na.wav\t0.1\t0.2\tdoor\n"},
        {"metadata/all.csv": "frame,class,azimuth,elevation,file\n1,7,0,0,A\n5,0,0,0,audio/b.wav\n,,,,c\n"},
        {"all.txt": "file start end class\nb 0.5 0.6 female speech\nc\na 9 10 bell\n", "a.txt": "0.1\t0.2\tdoor\n"},
        {
            "a.Table.1.selections.txt": f"{RAVEN}Begin File\tFile Offset (s)\tSpecies\n"
            "1\tS\t1\t0.1\t0.2\ta.wav\t0.1\tdoor\n2\tS\t1\t60.5\t60.6\tb.wav\t0.5\tfemale speech\n",
            "c.txt": "",
        },
    ],
)
def test_one_table_labels_several_recordings(write_file, tables):
    for name, text in ({f"audio/{name}.wav": "" for name in "abcd"} | tables).items():
        write_file(f"in/{name}", text)
    assert read_corpus_labels() == {"a": [[1, DOOR]], "b": [[5, SPEECH]], "c": []}


def test_recordings_of_one_name_are_listed_with_their_directories(write_file):
    header = "file,start,end,class\n"
    for day in ("day1", "day2"):
        write_file(f"in/{day}/take.wav")
    write_file("in/all.csv", f"{header}day2\\take.wav,0.5,0.6,0\nday1/take.wav,0.1,0.2,door\n")
    assert read_corpus_labels() == {"day1-take": [[1, DOOR]], "day2-take": [[5, SPEECH]]}
    table = write_file("in/all.csv", f"{header}take.wav,0.1,0.2,door\n")
    with pytest.raises(SeldError, match="Add its directory"):
        read_corpus_labels()
    table.rename("in/day2/all.csv")
    assert read_corpus_labels() == {"day2-take": [[1, DOOR]]}
    write_file("in/day2/more.csv", f"{header}take.wav,0.3,0.4,door\n")
    with pytest.raises(SeldError, match="both have labels"):
        read_corpus_labels()


def test_one_table_is_cached_and_scored(write_file):
    write_wav(Path("in/test/a.wav"), make_noise(1))
    write_file("in/test/all.csv", "file,frame,class,azimuth,elevation\na.wav,1,0,10,0\na.wav,9,0,10,0\nb.wav,1,0,0,0\n")
    with pytest.raises(SeldError, match="b has no foa audio"):
        build_cache("in", "cache")
    write_wav(Path("in/test/b.wav"), make_noise(1, 1))
    assert build_cache("in", "cache").cache.labels("a").frame.tolist() == [1, 9]
    write_file("pred/a.csv", "1,0,10,0\n9,0,10,0\n")
    write_file("pred/b.csv", "1,0,0,0\n")
    summary = seldkit.score(ref="in", pred="pred")
    assert (summary["recordings"], summary["whole"]["micro"]["F"]) == (2, 1)


@pytest.mark.parametrize(
    "text",
    [
        "mic,radius_m,azimuth,elevation\n1,0.05,0,0\n2,0.05,90,0\n3,0.04,0,90\n",
        "Colatitude (deg);Azimuth (deg);Radius (cm)\n90;360;5\n90;-270;5\n0;0;4,0\n",
        "az_rad el_rad r_mm\n0 0 50\n1.570796 0 50\n0 1.570796 40\n",
        "x,y,z,azimuth,elevation\n0.05,0,0,0,0\n0,0.05,0,0,0\n0,0,0.04,0,0\n",
    ],
)
def test_spherical_positions_equal_cartesian_ones(write_file, text):
    expected = np.diag([0.05, 0.05, 0.04])
    positions = get_capsule_positions(parse_array_specification(write_file("array.csv", text).name, Path(), ""))
    np.testing.assert_allclose(positions, expected - expected.mean(0), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("r,theta,phi\n0.05,0,90\n0.05,90,90\n", "expected the columns"),
        ("r,azimuth,inclination\n0.05,0,90\n0.05,90,90\n", "expected the columns"),
        ("mic,azimuth,elevation\n1,0,0\n2,90,0\n", "expected the columns"),
        ("radius,azimuth\n0.05,0\n0.05,3.14\n", "may be radians"),
        ("radius,azimuth,elevation\n0.05,0,55\n0.05,90,125\n", "colatitudes"),
    ],
)
def test_ambiguous_spherical_positions_are_rejected(write_file, text, message):
    with pytest.raises(SeldError, match=message):
        parse_array_specification(write_file("array.csv", text).name, Path(), "")


@pytest.mark.parametrize("name", ["array.csv", "array.txt", "metadata/positions.tsv"])
def test_the_array_file_is_neither_labels_nor_skipped(write_file, name):
    write_file(f"in/{name}", "mic\tr\taz\tel\n1\t0.05\t0\t0\n2\t0.05\t90\t0\n")
    write_file("in/seldkit.toml", f'array = "./{name}"\n')
    write_file("in/a.wav")
    write_file("in/a.txt", "0.1\t0.2\tdoor\n")
    assert read_corpus_labels() == {"a": [[1, DOOR]]}


def test_dangling_links_do_not_stop_caching(write_file):
    for name in "ab":
        write_wav(Path(f"in/{name}.wav"), make_noise(1))
    write_file("in/a.csv", "1,0,0,0,0\n")
    for name in ("notes.txt", "old.csv", "gone.mp4", "lost.wav", "latest"):
        Path("in", name).symlink_to("deleted")
    assert len(build_cache("in", "cache").computed) == 2
    Path("in/b.txt").symlink_to("deleted")
    with pytest.raises(SeldError, match=r"Cannot read .*b\.txt"):
        build_cache("in", "cache")


def test_tau_nigens_2021_has_its_official_splits(root):
    splits = dict(enumerate(["train", "train", "train", "train", "val", "test"], 1))
    for kind, suffix in (("foa", "wav"), ("mic", "wav"), ("metadata", "csv")):
        names = [f"{kind}_dev/dev-{split}/fold{fold}_room1_mix001.{suffix}" for fold, split in splits.items()]
        create_empty_files(root, *names, f"{kind}_eval/eval-test/mix001.{suffix}")
    recordings = load_corpus([root]).recordings
    assert [recording.split for recording in recordings] == [*splits.values(), "eval"]
    assert all(recording.foa and recording.mic and recording.labels for recording in recordings)
    assert len(load_corpus([root]).classes) == 12
    create_empty_files(root, "foa_dev/dev-test/fold4_room2_mix001.wav")
    with pytest.raises(SeldError, match="fold4 in its name says test"):
        load_corpus([root])
