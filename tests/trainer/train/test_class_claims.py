"""A run reports only the class names and distances that it was trained on, and keeps the classes that it inherits."""

import numpy as np
import pytest
import torch

import seldkit
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_trainer.runs import evaluation
from support import build_cache, make_noise, train_tiny_run, write_wav

SMALL = {"options.width": 4, "threshold": 0.001}  # every class is then detected in every frame


def write_source(root, classes, rows, seed=0):
    """Write two training recordings and a test recording. Each of `rows` is "CLASS,0,AZIMUTH,ELEVATION[,DISTANCE]"."""
    for index, name in enumerate(["train/a", "train/b", "test/c"]):
        path = write_wav(root / f"{name}{seed}.wav", make_noise(2, 10 * seed + index))
        lines = [f"{frame},{row}\n" for frame in range(18) for row in rows]
        path.with_suffix(".csv").write_text("".join(lines))
    if classes:
        (root / "classes.txt").write_text("\n".join(classes))
    return root


def train_on_sources(directory, sources, init=None, **settings):
    cache = build_cache(sources, directory / "cache")
    return train_tiny_run(cache, directory / "run", init=init, settings=SMALL | settings), cache


def predict_distances(*runs):
    """Return whether each class is predicted with a distance."""
    prediction = seldkit.Predictor(*runs)(make_noise(1), sample_rate=24_000)
    return {prediction.classes[int(row[1])]: bool(np.isfinite(row[5])) for row in prediction.events.table}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A run on doors with a distance and knocks without, its cache, and its corpus."""
    root = tmp_path_factory.mktemp("base")
    source = write_source(root / "data", ["door", "knock"], ["0,0,10,0,200", "1,0,90,0,0"])
    return *train_on_sources(root, [source]), source


def test_a_class_without_distance_labels_gets_no_distance(base):
    assert predict_distances(base[0]) == {"door": True, "knock": False}
    assert predict_distances(seldkit.load_model(base[0])) == {"door": True, "knock": False}


@pytest.mark.slow
def test_distance_is_per_class_across_sources_and_in_an_ensemble(base, tmp_path):
    sources = [write_source(tmp_path / "a", ["door"], ["0,0,10,0"], 1)]
    sources.append(write_source(tmp_path / "b", ["knock"], ["0,0,10,0,150"], 2))
    run, _ = train_on_sources(tmp_path, sources, validation="none")
    assert predict_distances(run) == {"door": False, "knock": True}
    assert predict_distances(run, base[0]) == {"door": False, "knock": False}


@pytest.mark.slow
@pytest.mark.parametrize("classes", [["dog"], ["door", "knock", "dog"], ["knock", "dog"]])
def test_adding_a_class_keeps_the_others_and_their_scores(base, tmp_path, classes):
    source = write_source(tmp_path / "new", classes, [f"{len(classes) - 1},0,-50,0"], 1)
    run, _ = train_on_sources(tmp_path, [source], init=base[0], validation="none")
    assert run.classes[: len(classes)] == classes and {*run.frozen_classes} == {"door", "knock"}
    assert predict_distances(run) == {"dog": False, "door": True, "knock": False}
    before, after = seldkit.score(base[0]), seldkit.score(run, cache=base[1])
    assert after["classes"] == ["door", "knock"] and "Predictions of dog are not scored" in after["remarks"][0]
    assert after["official"]["macro"] == pytest.approx(before["official"]["macro"], abs=1e-3)


@pytest.mark.slow
def test_every_layer_is_trained_if_no_class_can_be_forgotten_or_none_is_kept(base, tmp_path):
    source = write_source(tmp_path / "new", ["dog"], ["0,0,-50,0"], 1)
    merged, cache = train_on_sources(tmp_path / "a", [source, base[2]], init=base[0], validation="none")
    replaced, _ = train_on_sources(tmp_path / "b", [source], init=base[0], validation="none", keep_classes=False)
    assert (merged.classes, replaced.classes) == (["door", "knock", "dog"], ["dog"])
    weights = [torch.load(run.best)["state_dict"]["network.projection.weight"] for run in (base[0], merged, replaced)]
    assert not torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])
    assert "no class for dog" in seldkit.score(base[0], cache=cache)["remarks"][0]
    figure = seldkit.plot("c1", base[0], cache=cache)
    assert "dog" in [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]
    with pytest.raises(SeldError, match="no name in common"):
        seldkit.score(replaced, cache=base[1])


@pytest.mark.slow
def test_unnamed_classes_get_placeholder_names(tmp_path):
    source = write_source(tmp_path / "data", [], ["0,0,10,0", "1,0,90,0"])
    run, cache = train_on_sources(tmp_path, [source])
    seldkit.predict(run, source / "test", tmp_path / "found")
    expected = [f"class {index}" for index in range(13)]
    assert (tmp_path / "found/classes.txt").read_text().splitlines() == seldkit.score(run)["classes"] == expected
    assert "speech" not in (tmp_path / "found/c0.events.csv").read_text()
    before = seldkit.score(run)["official"]["per_class"]["LE"][:2]
    (source / "classes.txt").write_text("door\nknock")
    build_cache(source, cache)
    after = seldkit.score(run)
    assert after["classes"] == ["door", "knock"]
    np.testing.assert_allclose(after["official"]["per_class"]["LE"], before)


@pytest.mark.slow
def test_a_run_whose_distances_are_all_zero_is_scored(tmp_path):
    source = write_source(tmp_path / "data", ["door"], ["0,0,30,0,150"])
    run, _ = train_on_sources(tmp_path, [source])
    with pytest.MonkeyPatch.context() as patch:
        format_dcase_csv = evaluation.format_dcase_csv
        patch.setattr(evaluation, "format_dcase_csv", lambda e: format_dcase_csv(Events(e.table * [1, 1, 1, 1, 1, 0])))
        assert seldkit.score(run, metrics=2024)["official"]["macro"]["RDE"] == pytest.approx(1)
    with pytest.raises(SeldError, match="trained on distances for enough steps"):
        seldkit.export(run, tmp_path / "out", 2024)
