"""Finding, parsing and writing class lists."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seldkit
from seld_data.corpus.classes import STARSS_CLASSES, format_classes_file, has_class_names, read_classes_file
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_pipeline.reading import read_recording_labels
from support import (
    build_cache,
    create_empty_files,
    train_tiny_run,
)


@pytest.mark.parametrize(
    "text",
    [
        "class\ndoor\nknock",
        "# mine\ndoor\n\nknock\n",
        "id,name\n1,knock\n0,door",
        "Classes:\ndoor\nknock",
        "door;0\nknock;1",
    ],
)
def test_class_list_variants_are_parsed(root, text):
    (create_empty_files(root, "labels/a") / "labels/Classes.txt").write_text(text)
    assert load_corpus([root]).classes == ("door", "knock")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\n2\n3", "names in words"),
        ("1 door\n2 knock", "0 to 1"),
        ("#mine\ndoor\nknock", "comment or a class"),
        ("Kitchen\n\ndoor\nknock", "title or a class"),
    ],
)
def test_ambiguous_class_list_is_rejected(root, text, cause):
    (create_empty_files(root, "a") / "classes.txt").write_text(text)
    with pytest.raises(SeldError, match=cause):
        load_corpus([root])


@given(st.lists(st.sampled_from(["door", "#1", "name", "2 cats", "note:", "Tür", "a, b"]), min_size=2, unique=True))
def test_class_list_round_trips(tmp_path_factory, names):
    (path := tmp_path_factory.getbasetemp() / "round.txt").write_text(format_classes_file(names))
    assert read_classes_file(path) == tuple(names)


def test_sibling_and_ancestor_class_lists_are_checked(root):
    (create_empty_files(root, "part/x/a", "part/y/b") / "classes.txt").write_text("cat\ndog")
    with pytest.raises(SeldError, match="may or may not apply to it"):
        load_corpus([root / "part"])
    (root / "part/x/classes.txt").write_text("cat\ndog")
    (root / "part/y/classes.txt").write_text("dog\ncat")
    with pytest.raises(SeldError, match="different class lists"):
        load_corpus([root / "part"])


@pytest.mark.slow
def test_copied_labels_are_scored_with_run_classes(corpus_copy, tmp_path):
    (corpus_copy / "classes.txt").write_text("a\nb\nc")
    run = train_tiny_run(build_cache(corpus_copy, tmp_path / "cache"), tmp_path / "run")
    by_run, labels = seldkit.score(run), shutil.copytree(corpus_copy / "metadata_dev", tmp_path / "labels")
    assert seldkit.score(ref=labels, pred=run.path / "predictions")["official"] == by_run["official"]


def write_source(directory, classes, rows):
    """Write one recording, with a label row for each class index or name in `rows`."""
    create_empty_files(directory, f"train/{directory.name}")
    text = "".join(f"{frame},{label},0,10,0\n" for frame, label in enumerate(rows))
    (directory / "train" / f"{directory.name}.csv").write_text("frame,class,source,azimuth,elevation\n" + text)
    if classes:
        (directory / "classes.txt").write_text("\n".join(classes))
    return directory


def read_class_names(corpus):
    events = {r.id: read_recording_labels(r, corpus.classes) for r in corpus.recordings}
    return {name: [corpus.classes[label] for label in rows.label] for name, rows in events.items()}


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (["door", "knock", "dog"], ("door", "knock", "dog")),
        (["knock", "door"], ("door", "knock")),
        (["dog"], ("door", "knock", "dog")),
        (["dog", "owl", "door"], ("dog", "owl", "door", "knock")),
    ],
)
def test_class_lists_of_sources_are_merged_by_name(root, second, expected):
    sources = [write_source(root / "a", ["door", "knock"], [1, 0]), write_source(root / "b", second, [0, second[-1]])]
    names = {"a": ["knock", "door"], "b": [second[0], second[-1]]}
    corpus = load_corpus(sources)
    assert corpus.classes == expected and read_class_names(corpus) == names
    seldkit.write_manifest(sources, root / "both.csv")
    third = write_source(root / "c", ["bee", "ant", "knock", "cat", "door"], [2])
    assert read_class_names(load_corpus([root / "both.csv", third])) == names | {"c": ["knock"]}


def test_index_beyond_the_list_of_its_source_is_rejected(root):
    corpus = load_corpus([write_source(root / "a", ["door"], [1]), write_source(root / "b", ["door", "dog"], [1])])
    with pytest.raises(SeldError, match="class 1 is outside 0 to 0"):
        read_class_names(corpus)


def test_source_without_a_class_list_allows_only_an_extension_of_starss(root):
    sources = [write_source(root / "a", [], [1]), write_source(root / "b", [*STARSS_CLASSES, "dog"], [13])]
    assert read_class_names(load_corpus(sources)) == {"a": ["male speech"], "b": ["dog"]}
    with pytest.raises(SeldError, match="does not name its classes"):
        load_corpus([sources[0], write_source(root / "c", ["door", "dog"], [1])])


@pytest.mark.parametrize(
    ("name", "rows", "expected"), [("take", [0, 1], False), ("take", ["Door"], True), ("fold3_room4_mix001", [0], True)]
)
def test_starss_names_need_evidence(root, name, rows, expected):
    source = write_source(root / name, [], rows)
    seldkit.write_manifest(source, root / "list.csv")
    assert has_class_names(load_corpus([source])) == has_class_names(load_corpus([root / "list.csv"])) == expected


def test_predictions_are_scored_by_class_name(root):
    labels = write_source(root / "a", ["door", "knock"], [1, 0, 0])
    other = write_source(root / "b", ["dog", "owl", "knock"], [])
    seldkit.write_manifest([labels, other], root / "both.csv")
    predictions = root / "found"
    predictions.mkdir()
    (predictions / "classes.txt").write_text("knock\ncat\ndoor")
    (predictions / "a.csv").write_text("0,0,10,0\n1,1,10,0\n1,2,10,0\n2,2,10,0\n")
    summary = seldkit.score(ref=labels, pred=predictions)
    assert summary["classes"] == ["door", "knock"] and summary["official"]["macro"]["F"] == 1
    assert any("Predictions of cat are not scored" in remark for remark in summary["remarks"])
    (predictions / "b.csv").touch()
    assert seldkit.score(ref=root / "both.csv", pred=predictions)["official"]["per_class"]["F"] == [0, 0, 1, 1]


def test_predicted_class_order_is_not_applied_to_starss_labels(root):
    labels, predictions = write_source(root / "a", [], [0, 0, 0]), root / "found"
    predictions.mkdir()
    (predictions / "classes.txt").write_text(format_classes_file(["kettle", *STARSS_CLASSES]))
    (predictions / "a.csv").write_text("0,1,10,0\n1,1,10,0\n2,1,10,0\n")
    with pytest.raises(SeldError, match="female speech is class 1 in the predictions but 0 in STARSS"):
        seldkit.score(ref=labels, pred=predictions)
    assert seldkit.score(ref=labels, pred=predictions, classes=STARSS_CLASSES)["official"]["micro"]["F"] == 1
