import json
import shutil

import numpy as np
import pytest
import soundfile

from seld_data.geometry import to_vectors
from seld_pipeline.check.corpus import check_corpus
from seld_pipeline.check.directions import diagnose_direction_error
from seld_pipeline.locate.steering import Microphone
from support import NAMES, find_file, format_array_name, invoke_cli, make_noise, write_wav


def run_check(source, *options, status=1):
    return json.loads(invoke_cli("check", source, "--json", *options, status=status).stdout)


def transform_audio(corpus, names, change):
    for name in names:
        write_wav(find_file(corpus, name), change(soundfile.read(find_file(corpus, name))[0]))


def test_valid_corpus_has_no_faults(corpus):
    result = run_check(corpus, status=0)
    assert (result["splits"]["train"]["rooms"], result["splits"]["test"]["recordings"]) == (3, 2)
    assert result["splits"]["test"]["hours"] == 0.003
    assert result["direction_error"] < 4
    assert "No faults found" in invoke_cli("check", corpus).stdout


def test_real_speech_matches_its_labels(reference):
    assert run_check(reference / "data/recordings", status=0)["direction_error"] < 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x * [1, -1, 1, 1], "azimuth is mirrored"),
        (lambda x: x * [1, 1, -1, 1], "upside down"),
        (lambda x: x[:, [0, 3, 2, 1]], "x and y axes are swapped"),
        (lambda x: x[:, [0, 3, 1, 2]] * [0.707, 1, 1, 1], "FuMa"),
        (
            lambda x: np.column_stack([x[:, 0], make_noise(len(x) / 24_000, len(x))[:, 1:] / 2]),
            "no swap of axes explains",
        ),
    ],
)
@pytest.mark.slow
def test_wrong_directions_are_explained(corpus_copy, change, cause):
    transform_audio(corpus_copy, NAMES, change)
    faults = run_check(corpus_copy)["faults"]
    assert all(cause in fault for fault in faults) and (len(faults) == 1 or cause == "FuMa")
    if cause == "FuMa":
        run_check(corpus_copy, "--set", "audio.order=fuma", status=0)


def test_injected_faults_are_reported(corpus_copy):
    transform_audio(corpus_copy, NAMES[:1], lambda x: (x * 15).clip(-1, 1))
    transform_audio(corpus_copy, NAMES[1:2], lambda x: x * [1, 1, 0, 1])
    find_file(corpus_copy, NAMES[2], "metadata").write_text("400,1,0,0,0\n")
    find_file(corpus_copy, NAMES[3], "metadata").unlink()
    for kind in ("foa", "mic"):
        find_file(corpus_copy, NAMES[4], kind).unlink()
    duplicate = find_file(corpus_copy, NAMES[6])
    write_wav(
        duplicate.with_suffix(".flac"), soundfile.read(find_file(corpus_copy, NAMES[5]))[0].repeat(2, 0) / 2, 48_000
    )
    duplicate.unlink()
    shutil.copy(find_file(corpus_copy, NAMES[5], "metadata"), find_file(corpus_copy, NAMES[6], "metadata"))
    faults = run_check(corpus_copy)["faults"]
    causes = ["clipping", "dead channel: 3", "past the end", "labels file is missing", "unpaired", "in two splits"]
    for name, cause in zip(NAMES, causes, strict=False):
        assert any(name in fault and cause in fault for fault in faults), cause


def test_brief_clipping_and_allowed_overrun_are_not_faults(corpus_copy):
    transform_audio(
        corpus_copy, NAMES[:1], lambda x: (x * np.where(np.arange(len(x)) < 4_000, 40, 1)[:, None]).clip(-1, 1)
    )
    with find_file(corpus_copy, NAMES[1], "metadata").open("a") as labels:
        labels.write("70,1,0,0,0,150\n")
    result = run_check(corpus_copy, "--set", "labels.overrun=5", status=0)
    assert any("clipping in 2 of 30 frames" in note for note in result["notes"])


def test_constant_offset_is_not_diagnosed_as_swap():
    rng = np.random.default_rng(0)
    for _ in range(12):
        azimuth, elevation = rng.uniform(-180, 180, 2).repeat(50), rng.uniform(-20, 20, 2).repeat(50)
        measured = to_vectors(azimuth + 25 + rng.normal(0, 3, 100), elevation + rng.normal(0, 3, 100))
        diagnosis = diagnose_direction_error(measured, to_vectors(azimuth, elevation), Microphone("foa"))
        assert not diagnosis.is_swap and "a constant 2" in diagnosis.cause


def test_audio_must_fit_the_array(tmp_path):
    square = ((0.05, 0, 0), (0, 0.05, 0), (-0.05, 0, 0), (0, -0.05, 0))
    directions, parts = [(20, -10), (-100, 30), (140, 0)], []
    for seed, direction in enumerate(directions):
        leads = np.outer(np.arange(12_001), np.array(square) @ to_vectors(*direction)) / 343
        spectrum = np.fft.rfft(make_noise(1, seed)[:, :1], axis=0) * np.exp(2j * np.pi * leads)
        parts.append(np.fft.irfft(spectrum, axis=0) * (1 + seed))
    write_wav(tmp_path / "a.wav", np.concatenate(parts))
    np.savetxt(tmp_path / "a.csv", [(frame, 0, 0, *directions[frame // 10]) for frame in range(30)], "%d", ",")
    [fault] = check_corpus([tmp_path], "mic").faults
    assert "does not sound like STARSS's tetrahedron" in fault
    [fault] = check_corpus([tmp_path], "mic", {"audio.array": "mic"}).faults
    assert "may not fit the array" in fault
    report = check_corpus([tmp_path], "mic", {"audio.array": format_array_name(square)})
    assert not report.faults and report.direction_error < 8
