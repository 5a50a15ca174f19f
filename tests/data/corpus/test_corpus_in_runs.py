"""How sweeps, training, scoring and prediction use a corpus."""

import shutil

import pytest
import soundfile

import seldkit
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_trainer.runs.lookup import find_default_run
from support import (
    NAMES,
    build_cache,
    create_empty_files,
    find_file,
    invoke_cli,
    train_tiny_run,
    write_recording,
    write_wav,
)


def test_sweep_rejects_metadata_set_for_one_system(root):
    (root / "s.toml").write_text(
        'corpora.c = "x"\nmodels = ["swift"]\nsystems.b = {model = "swift", set.audio.order = "fuma"}'
    )
    with pytest.raises(SeldError, match="b states it but swift does not"):
        seldkit.run_sweep(root / "s.toml")


@pytest.mark.slow
def test_each_trial_reads_its_feature_variant(corpus, root):
    (root / "s.toml").write_text(
        f'corpora.c = "{corpus}"\nout = "{root}/out"\ncache = "{root}/cache"\nmodels = ["swift"]\n'
        'systems.b = {model = "swift", set = {mel.bands = 32, iv.bands = 32}}\n'
        "set = {steps = 1, batch = 2, validation = 'none', options.width = 4}"
    )
    seldkit.run_sweep(root / "s.toml", workers=0)
    runs = [seldkit.open_run(root / f"out/c/{name}-foa-seed0") for name in ("swift", "b")]
    assert [run.variants["mel"].shape for run in runs] == [(4, 64), (4, 32)]


@pytest.mark.slow
def test_rooms_are_qualified_by_fold_and_roomless_recording_trains(corpus_copy, root):
    write_recording(corpus_copy, "fold1_room2_mix001", seed=70)
    write_recording(corpus_copy, "kitchen", seed=71)
    build_cache(corpus_copy, root / "cache")
    run = train_tiny_run(root / "cache", root / "a")
    assert "kitchen" in run.training and {name[:5] for name in run.validation} == {"fold3"}
    with pytest.raises(SeldError, match="Write fold1_room2 or fold3_room2"):
        train_tiny_run(root / "cache", root / "b", settings={"validation_rooms": [2]})
    assert (
        train_tiny_run(root / "cache", root / "b", settings={"validation_rooms": ["fold3_room2"]}).validation
        == NAMES[2:4]
    )


@pytest.mark.slow
def test_score_defaults_to_last_trained_run(cache, root, monkeypatch):
    monkeypatch.chdir(root)
    train_tiny_run(cache, None)
    train_tiny_run(cache, "runs/exp/new", seed=1)
    invoke_cli("score")
    assert [str(path.parent) for path in root.rglob("scores_2023.json")] == [f"{root}/runs/exp/new"]
    with pytest.raises(SeldError, match="Leave out --model"):
        invoke_cli("score", "--run", "runs/exp/new", "--model", "mixer")
    with pytest.raises(SeldError, match=r"--classes .* to a run"):
        invoke_cli("score", "--classes", 3)
    shutil.copytree("runs/swift-foa", "runs/a-colleagues", copy_function=shutil.copy)
    pointer = root / "runs/last-run.txt"
    assert pointer.read_text() == "runs/exp/new\nruns/swift-foa\n"
    for content in (b"runs/swift-foa", b"\xef\xbb\xbfruns/swift-foa/ \r\n\r\n", b"runs/dele\nruns/swift-foa\n"):
        pointer.write_bytes(content)
        assert str(find_default_run().path) == "runs/swift-foa"
    pointer.unlink()
    with pytest.raises(SeldError, match="Which run is meant"):
        invoke_cli("score")


@pytest.mark.parametrize("location", ["mic_dev/day1/take.wav", "take_MIC.wav", "stated/take.wav"])
def test_predict_rejects_audio_named_as_other_format(run, corpus, root, location):
    (create_empty_files(root, location, "stated/x.txt") / "stated/seldkit.toml").write_text('format = "mic"')
    shutil.copy(find_file(corpus, NAMES[6]), root / location)
    for argument in (root / location, (root / location).parent):
        with pytest.raises(SeldError, match=r"is mic audio|no foa audio"):
            seldkit.predict(run, argument, root / "out")
    assert not (root / "out").exists()


def test_mic_audio_is_detected_from_signal(run, reference, root):
    samples, rate = soundfile.read(reference / "data/recordings/rooms_mic.wav")
    with pytest.raises(SeldError, match=r"The array .*(MIC|mic)"):
        seldkit.Predictor(run)(samples, sample_rate=rate)
    write_wav(root / "in/a.wav", samples)
    with pytest.raises(SeldError, match=r"a\.wav .*(MIC|mic)"):
        build_cache(root / "in", root / "cache")


@pytest.mark.parametrize("name", ["#1", "back\\slash", "new\nline", "=sum"])
@pytest.mark.slow
def test_special_characters_in_names_round_trip(run, corpus, root, name):
    (root / "in").mkdir()
    shutil.copy(find_file(corpus, NAMES[6]), root / "in" / f"{name}.wav")
    invoke_cli("manifest", root / "in", "-o", root / "m.csv")
    assert load_corpus([root / "m.csv"]) == load_corpus([root / "in"])
    assert seldkit.predict(run, root / "in", root / "out") == seldkit.predict(run, root / "in", root / "out")


@pytest.mark.slow
def test_run_of_older_recipe_revision_is_not_retrained(cache, root):
    old_run = train_tiny_run(cache, root / "run", settings={"revision": 1, "relative_level": False})
    assert train_tiny_run(cache, root / "run").recipe == old_run.recipe
