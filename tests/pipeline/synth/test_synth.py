import errno
import json
import shutil
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

import seldkit
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_data.events.reading import read_labels
from seld_data.geometry import FOA_AXES, compute_angle, to_vectors
from seld_data.storage.protected_writer import LEDGER
from seld_pipeline.audio.extract import extract
from seld_pipeline.executor import Executor
from seld_pipeline.synth.config import SynthesisConfig
from seld_pipeline.synth.corpus import synthesize_corpus
from seld_pipeline.synth.sofa import read_sofa
from seld_pipeline.synth.sounds import find_sounds, sample_dry_sound
from support import invoke_cli, make_noise, write_wav


@pytest.fixture
def sounds(tmp_path):
    for seed, name in enumerate(["Door", "12_knock"]):
        write_wav(tmp_path / "sounds" / name / "a.flac", make_noise(3, seed)[:, :2], 48_000 if seed else 16_000)
    return tmp_path / "sounds"


def run_synth(sounds, out, *options):
    invoke_cli("synth", sounds, "-o", out, "--scenes", 3, "--seconds", 8, "--rooms", 2, *options)
    return load_corpus([out]).recordings


@pytest.mark.slow
def test_simulated_directions_match_labels(sounds, tmp_path):
    recordings = run_synth(sounds, tmp_path / "out", "--moving", 1, "--overlap", 1)
    assert json.loads(invoke_cli("check", tmp_path / "out", "--json").stdout)["direction_error"] < 15
    events = read_labels(recordings[0].labels)
    assert {*events.label} <= {7, 12} and len({*events.azimuth}) > 5 and (events.distance > 0.3).all()
    for shadow, bands in ((False, slice(8, 32)), (True, slice(8, 32)), (True, slice(36, 60))):
        cues = extract(recordings[0].mic, ["piv"], {"piv.shadow": shadow})["piv"][:, np.argsort(FOA_AXES), bands]
        measured = cues.reshape(-1, 5, 3, 24).sum((1, 3))
        assert np.median(compute_angle(measured[events.frame], events.vectors)) < 25

    repeated = run_synth(sounds, tmp_path / "again", "--moving", 1, "--overlap", 1, "--workers", 1)
    np.testing.assert_array_equal(*(extract(scenes[2].foa, ["mel"])["mel"] for scenes in (recordings, repeated)))
    with pytest.raises(SeldError, match="with different sounds or options"):
        run_synth(sounds, tmp_path / "out", "--seed", 1)


@pytest.mark.slow
def test_measured_responses(sounds, tmp_path):
    lines = ["Room;Azimuth;Elevation;FOA"]
    for azimuth in range(-150, 180, 60):
        response, (x, y, z) = np.zeros((9_000, 4)), to_vectors(azimuth, 10.5)
        response[7_000] = 0.5 * np.array([1, y, z, x])
        lines.append(f"hall;{azimuth};10,5;{write_wav(tmp_path / f'{azimuth}.wav', response).name}")
    (tmp_path / "responses.csv").write_text("\n".join(lines))
    recordings = run_synth(sounds, tmp_path / "out", "--responses", tmp_path / "responses.csv")
    assert not recordings[0].mic and np.isnan(read_labels(recordings[0].labels).distance).all()
    assert json.loads(invoke_cli("check", tmp_path / "out", "--json").stdout)["direction_error"] < 4


def test_custom_directory_names_define_classes(sounds):
    (sounds / "Door").rename(sounds / "cat")
    assert find_sounds(sounds).classes == ("cat", "knock")
    with pytest.raises(SeldError, match="cat is not named after one of the classes"):
        find_sounds(sounds, ["dog", "knock"])


def write_sofa(path, layout=lambda w, y, z, x: [w, y, z, x]):
    """The listener stands off the origin and faces left, so each azimuth is 90 degrees less for it."""
    azimuths = np.arange(-150, 180, 60)
    x, y, z = to_vectors(azimuths - 90, np.full(6, 20)).T
    with h5py.File(path, "w") as file:
        file["Data.IR"] = np.transpose(layout(np.ones(6), y, z, x))[..., None] * (np.arange(600) == 300)
        file["Data.SamplingRate"], file["ListenerPosition"], file["ListenerView"] = [48_000], [[1, 2, 0]], [[90, 0, 1]]
        file["ListenerView"].attrs["Type"] = np.bytes_("spherical")
        file["SourcePosition"] = 2 * to_vectors(azimuths, np.full(6, 20)) + [1, 2, 0]
    return path


@pytest.fixture
def synthesize_small(sounds, tmp_path):
    responses = write_sofa(tmp_path / "room.sofa")

    def synthesize_scenes(out, force=False, **options):
        config = SynthesisConfig(**{"scenes": 1, "seconds": 2, "responses": responses} | options)
        return synthesize_corpus(find_sounds(sounds), out, config, Executor(0), force)

    return synthesize_scenes


@pytest.mark.parametrize(
    "layout",
    [
        lambda w, y, z, x: [w, y, z, x],
        lambda w, y, z, x: [w * 2**-0.5, x, y, z],
        lambda w, y, z, x: [w * 3**-0.5, y, z, x, *[x * y] * 5],
    ],
    ids=["SN3D", "FuMa", "second-order N3D"],
)
def test_sofa_responses(tmp_path, layout):
    room = read_sofa(write_sofa(tmp_path / "room.sofa", layout))
    np.testing.assert_allclose(room.points[0], 2 * to_vectors(120, 20), atol=1e-6)
    gains = room.get_impulse_response(room.points[0]).sum(1)
    np.testing.assert_allclose(gains[1:] / gains[0], to_vectors(120, 20)[list(FOA_AXES)], atol=1e-3)


def test_unsupported_sofa_files_raise(tmp_path):
    with pytest.raises(SeldError, match="do not point at its source"):
        read_sofa(write_sofa(tmp_path / "a.sofa", lambda w, y, z, x: [w] * 4))
    with pytest.raises(SeldError, match="four or more receivers"):
        read_sofa(write_sofa(tmp_path / "b.sofa", lambda w, y, z, x: [w + y, w - y]))
    with pytest.raises(SeldError, match="not a SOFA file"):
        read_sofa(write_wav(tmp_path / "c.wav", make_noise(1)))


def test_another_corpus_is_not_modified(synthesize_small, corpus_copy):
    before = sorted(corpus_copy.rglob("*"))
    with pytest.raises(SeldError, match="contains another corpus"):
        synthesize_small(corpus_copy, force=True)
    assert sorted(corpus_copy.rglob("*")) == before


def test_a_directory_is_extended_and_its_edits_are_kept(synthesize_small, tmp_path):
    synthesize_small(out := tmp_path / "out", fold=4)
    assert [*out.rglob(LEDGER), *out.rglob(".*")] == [out / LEDGER]
    (out / LEDGER).unlink()  # as written by a release without ledgers
    assert synthesize_small(out, fold=4, scenes=2) == 1
    first, second = load_corpus([out]).recordings
    assert first.split == second.split == "train" and Path(first.labels).with_name("classes.txt").exists()
    Path(second.labels).unlink()
    write_wav(Path(second.foa), make_noise(2))
    with pytest.raises(SeldError, match="has been changed"):
        synthesize_small(out, fold=4, scenes=2)
    assert synthesize_small(out, fold=4, scenes=2, force=True) == 1


@pytest.mark.parametrize(
    "option", [{"snr": (np.nan, 5)}, {"snr": (5, np.inf)}, {"seconds": np.nan}, {"moving": np.nan}]
)
def test_non_finite_options_raise(option):
    with pytest.raises(SeldError, match=f"{next(iter(option))} must be from"):
        SynthesisConfig(**option)


def test_full_disk_raises_with_advice(synthesize_small, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(SeldError, match=r"No space left on device\. Free some space"):
        synthesize_small(tmp_path / "out")


def test_variation_shifts_pitch_and_creates_sequences(tmp_path):
    files = [str(write_wav(tmp_path / "beep.wav", 0.5 * np.sin(2 * np.pi * np.arange(4_800)[:, None] / 24)))]
    rng = np.random.default_rng(0)
    drawn = [sample_dry_sound(rng, files, 3) for _ in range(30)]
    semitones = [12 * np.log2(np.abs(np.fft.rfft(dry[:3_600], 24_000)).argmax() / 1_000) for dry in drawn]
    assert -3.1 < min(semitones) < -2 and 2 < max(semitones) < 3.1
    assert 5 < sum(len(dry) > 20_000 for dry in drawn) < 25
    assert len(sample_dry_sound(rng, files, 0)) == 4_800


def test_single_format_fold_keeps_its_options(sounds, tmp_path):
    def add_scenes(scenes, **options):
        return seldkit.synthesise(sounds, tmp_path / "out", scenes=scenes, seconds=1, rooms=1, workers=0, **options)

    assert add_scenes(1, format="mic", vary=0) == add_scenes(2, format="mic") == 1
    assert sorted(path.name for path in (tmp_path / "out").glob("*_dev")) == ["metadata_dev", "mic_dev"]
    with pytest.raises(SeldError, match="with different sounds or options"):
        add_scenes(3, format="mic", vary=2)
    with pytest.raises(SeldError, match="one of foa, mic"):
        add_scenes(3, format="stereo")


@pytest.mark.parametrize(("split", "fold"), [("val", 2), ("val", 4), ("test", 2), ("test", 7)])
@pytest.mark.slow
def test_held_out_fold_requires_disjoint_sounds(sounds, tmp_path, split, fold):
    add_scenes = partial(
        seldkit.synthesise, out=tmp_path / "out", scenes=1, seconds=2, rooms=1, format="foa", workers=0
    )
    add_scenes(sounds)
    others = Path(shutil.copytree(sounds, tmp_path / "others"))
    write_wav(others / "Door" / "a.flac", make_noise(1, 5)[:, :1])
    with pytest.raises(SeldError, match=r"in the train split.*12_knock"):
        add_scenes(others, fold=fold, split=split)
    write_wav(others / "12_knock" / "a.flac", make_noise(1, 6)[:, :1])
    assert add_scenes(others, fold=fold, split=split) == add_scenes(sounds, fold=3) == 1
    splits = {entry.fold: entry.split for entry in load_corpus([tmp_path / "out"]).recordings}
    assert splits == {"1": "train", "3": "train", str(fold): split}
