"""Held-out data stays out of a model, regardless of its name, encoding or lineage."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import soxr

import seldkit
from seld_data.corpus.dry_sounds import find_shared_sounds, make_sound_id
from seld_data.errors import SeldError
from seld_pipeline.synth.sounds import read_sound_start
from seld_trainer.runs.leaks import find_duplicate_recordings, reject_audio_shared_by_splits
from support import NAMES, build_cache, find_file, invoke_cli, make_noise, train_tiny_run, write_recording, write_wav

COPIES = {
    "flac": lambda path, x: write_wav(path.with_suffix(".flac"), x),
    "48 kHz": lambda path, x: write_wav(path, soxr.resample(x, 24_000, 48_000), 48_000),
    "quieter floats": lambda path, x: write_wav(path, x / 8, subtype="FLOAT"),
    "rotated": lambda path, x: write_wav(path, x[:, [0, 3, 2, 1]]),
    "excerpt": lambda path, x: write_wav(path, x[12_345:]),
}


def add_copy(corpus, original, directory, name, copy=COPIES["flac"]):
    copy(corpus / "foa_dev" / directory / f"{name}.wav", soundfile.read(original)[0])
    (corpus / "metadata_dev" / directory).mkdir(exist_ok=True, parents=True)
    (corpus / "metadata_dev" / directory / f"{name}.csv").write_text("1,0,0,0,0,150\n")


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_a_test_recording_is_not_trained_on(corpus_copy, tmp_path, copy):
    add_copy(corpus_copy, find_file(corpus_copy, NAMES[7]), "dev-train-x", "renamed_copy", COPIES[copy])
    with pytest.raises(SeldError, match=f"{NAMES[7]} has the same audio as renamed_copy"):
        train_tiny_run(build_cache(corpus_copy, tmp_path / "cache"), tmp_path / "run")


@pytest.mark.slow
def test_a_copy_of_a_validation_recording_is_not_trained_on(corpus_copy, tmp_path):
    add_copy(corpus_copy, find_file(corpus_copy, NAMES[5]), "dev-train-x", "renamed_copy")
    run = train_tiny_run(
        build_cache(corpus_copy, tmp_path / "cache"), tmp_path / "run", settings={"validation_rooms": [3]}
    )
    assert run.training == NAMES[:4]


@pytest.mark.slow
def test_training_audio_is_detected_in_another_corpus(run, corpus, tmp_path):
    write_recording(tmp_path / "other", "fold3_room7_mix001", seed=70)
    add_copy(tmp_path / "other", find_file(corpus, NAMES[4]), "dev-test-x", "renamed_copy", COPIES["48 kHz"])
    cache = build_cache(tmp_path / "other", tmp_path / "cache")
    with pytest.raises(SeldError, match="trained or validated on renamed_copy"):
        seldkit.score(run, cache=cache)
    with pytest.raises(SeldError, match="renamed_copy, which are test recordings here"):
        train_tiny_run(cache, tmp_path / "child", init=run)
    standalone = shutil.copy(run / "best.pt", tmp_path / "standalone.pt")
    with pytest.raises(SeldError, match="renamed_copy, which are test recordings here"):
        train_tiny_run(cache, tmp_path / "child", init=standalone)


@pytest.mark.slow
def test_lineage_crosses_formats_and_generations(corpus, cache, tmp_path):
    invoke_cli("manifest", corpus, "-o", tmp_path / "m.csv", "--train-folds", 4)
    unsplit = build_cache(tmp_path / "m.csv", tmp_path / "cache", format="mic")
    parent = train_tiny_run(unsplit, tmp_path / "parent", format="mic", settings={"validation": "none"})
    with pytest.raises(SeldError, match=f"{NAMES[7]}, which are test recordings here"):
        train_tiny_run(cache, tmp_path / "child", init=parent)
    write_recording(tmp_path / "custom", "kitchen", seed=70)
    custom = build_cache(tmp_path / "custom", tmp_path / "custom cache")
    child = train_tiny_run(custom, tmp_path / "child", init=parent, settings={"validation": "none"})
    with pytest.raises(SeldError, match="cannot be its test set"):
        seldkit.score(child, cache=cache)


@pytest.mark.slow
def test_training_recordings_cannot_validate(cache, tmp_path):
    first, second = (
        train_tiny_run(cache, tmp_path / str(room), settings={"validation_rooms": [room]}) for room in (1, 2)
    )
    with pytest.raises(SeldError, match="cannot validate it"):
        seldkit.score([first, second], split="val")
    assert train_tiny_run(cache, tmp_path / "tuned", init=second).validation == second.validation
    unsplit = train_tiny_run(cache, tmp_path / "all", settings={"validation": "none"})
    with pytest.raises(SeldError, match="'validation': 'none'"):
        train_tiny_run(cache, tmp_path / "child", init=unsplit)


@pytest.mark.slow
def test_selection_on_the_test_fold_is_marked_in_every_result(run, corpus, cache, tmp_path):
    chosen = train_tiny_run(cache, tmp_path / "chosen", settings={"validation": "test"})
    child = train_tiny_run(cache, tmp_path / "child", init=chosen, settings={"validation": "none"})
    flags = [seldkit.score(runs)["chosen_on_test"] for runs in (run, chosen, child, [run, child])]
    assert flags == [False, True, True, True]
    assert json.loads((child.path / "scores_2023.json").read_text())["chosen_on_test"]
    assert "test fold" in invoke_cli("score", "--run", child.path).stdout
    assert seldkit.compare(run, child)["F"]["chosen_on_test"] == ["b"]
    seldkit.export(child, tmp_path / "submission", "baseline-2024")
    assert seldkit.score(ref=corpus, pred=tmp_path / "submission")["chosen_on_test"]


@pytest.mark.slow
def test_a_scored_fold_needs_every_label_file(corpus_copy, tmp_path):
    run = train_tiny_run(build_cache(corpus_copy, tmp_path / "cache"), tmp_path / "run")
    find_file(corpus_copy, NAMES[7], "metadata").unlink()
    build_cache(corpus_copy, tmp_path / "cache")
    with pytest.raises(SeldError, match=f"no label file for {NAMES[7]}"):
        seldkit.score(run)
    with pytest.raises(SeldError, match=f"no label file for {NAMES[7]}"):
        train_tiny_run(tmp_path / "cache", tmp_path / "other", settings={"validation": "test"})


def test_a_labelled_evaluation_set_is_scored_on_request(run, tmp_path):
    write_recording(tmp_path / "in", "mix001", seed=70, split="eval")
    assert seldkit.score(run, cache=build_cache(tmp_path / "in", tmp_path / "cache"), split="eval")["recordings"] == 1


@pytest.mark.parametrize("level", [0.0, 0.25, -(2**-15)])
def test_silence_is_not_a_leak(tmp_path, level):
    for split in ("train", "val", "test"):
        write_wav(tmp_path / "in" / split / f"quiet_{split}.wav", np.full((48_000, 4), level) * [1, 0, 0, 1])
        write_wav(tmp_path / "in" / split / f"noise_{split}.wav", make_noise(1))
    cache = build_cache(tmp_path / "in", tmp_path / "cache").cache
    assert find_duplicate_recordings(cache, cache.split("test"), cache.split("train")) == {"noise_test": "noise_train"}


SOUND_COPIES = {name: COPIES[name] for name in ("flac", "48 kHz", "quieter floats")} | {
    "mp3": lambda path, x: write_wav(path.with_suffix(".mp3"), x, subtype="MPEG_LAYER_III", compression_level=0.3)
}


@pytest.mark.parametrize("copy", SOUND_COPIES)
def test_reencoded_dry_sounds_are_recognized(tmp_path, copy):
    def identify_sound(path):
        return make_sound_id(read_sound_start(str(path)), path.name)

    originals = [identify_sound(write_wav(tmp_path / f"{seed}.wav", make_noise(1, seed)[:, 0])) for seed in range(20)]
    sound_id = identify_sound(SOUND_COPIES[copy](tmp_path / "copy.wav", make_noise(1, 7)[:, 0]))
    assert find_shared_sounds(originals, [sound_id]) == [originals[7]]
    assert find_shared_sounds(originals, ["3.wav"]) == [originals[3]]  # as earlier releases listed it


def test_different_clicks_are_not_one_dry_sound():
    first, second = (make_sound_id(decay ** np.arange(999), str(decay)) for decay in (0.5, 0.9))
    assert not find_shared_sounds([first], [second])


@pytest.mark.slow
def test_dry_sounds_of_test_scenes_are_not_trained_on(tmp_path):
    def synthesize(name, seeds, **options):
        for seed in seeds:
            copy = COPIES["48 kHz" if name == "b" else "flac"]
            copy(tmp_path / f"{name}_sounds/door/{name}{seed}.wav", make_noise(1, seed)[:, 0])
        options |= {"scenes": 1, "seconds": 3, "rooms": 1, "format": "foa", "workers": 0}
        seldkit.synthesise(tmp_path / f"{name}_sounds", tmp_path / name, **options)
        return tmp_path / name

    training = synthesize("a", (1, 2))
    overlapping, disjoint = synthesize("b", (2, 3), split="test", fold=4), synthesize("c", (4,), split="test", fold=4)
    with pytest.raises(SeldError, match=r"same sounds as the train split \(1 of 2"):
        reject_audio_shared_by_splits(build_cache([training, overlapping], tmp_path / "both").cache)
    cache = build_cache([training, disjoint], tmp_path / "cache")
    run = train_tiny_run(cache, tmp_path / "run", settings={"validation": "none"})
    assert seldkit.score(run)["recordings"] == 1
    with pytest.raises(SeldError, match=r"same sounds as .*run"):
        seldkit.score(run, cache=build_cache(overlapping, tmp_path / "other"))
