"""A command replaces only unmodified files that it wrote."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seldkit
from seld_data.cache import open_cache
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_data.storage.files import write_text
from seld_data.storage.protected_writer import LEDGER, ProtectedWriter
from support import NAMES, build_cache, find_file, invoke_cli, make_noise, train_tiny_run, write_recording, write_wav


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@given(st.lists(st.tuples(st.sampled_from(["report", "table", "user"]), st.integers(0, 3)), max_size=8))
def test_no_sequence_of_writes_loses_what_a_user_wrote(tmp_path_factory, writes):
    path, known = tmp_path_factory.mktemp("protected") / "a\nb", set()
    for writer, number in writes:
        before = path.read_text() if path.exists() else None
        if writer == "user":
            path.write_text(str(number))
        elif before in (None, str(number)) or (writer, before) in known:
            ProtectedWriter(writer).write_text(path, str(number))
            known.add((writer, str(number)))
        else:
            with pytest.raises(SeldError, match="force=True"):
                ProtectedWriter(writer).write_text(path, str(number))
            number = before
        assert path.read_text() == str(number)


def test_force_keeps_every_edited_version(tmp_path):
    path = tmp_path / "table.csv"
    for text in ("first edit", "second edit"):
        path.write_text(text)
        for number in "12":
            ProtectedWriter("table", force=True).write_text(path, number)
    contents = {file.name: file.read_text() for file in tmp_path.iterdir() if file.name != LEDGER}
    assert contents == {"table.csv": "2", "table.csv.bak": "first edit", "table.csv.2.bak": "second edit"}


@pytest.mark.parametrize(
    "line", [b'{"directory": ".", "name": "a", "ki\xff', b"\0" * 99, b'{"directory": ".", "n": 1}']
)
def test_truncated_ledger_line_affects_no_other_entry(tmp_path, line):
    ProtectedWriter("table").write_text(tmp_path / "a", "1")
    with (tmp_path / LEDGER).open("ab") as ledger:
        ledger.write(b"\n" + line)
    for text in "23":
        ProtectedWriter("table").write_text(tmp_path / "a", text)
    assert (tmp_path / "a").read_text() == "3"


def test_write_error_names_the_file(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    with pytest.raises(SeldError, match=r"report\.html: No space left on device\. Free some space"):
        ProtectedWriter("report").write_text(tmp_path / "report.html", "")
    with pytest.raises(OSError, match=r"run\.json"):
        write_text(tmp_path / "run.json", "")
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "predict --run {run} {corpus}/foa_dev/dev-test-x -o {out}",
        "locate {corpus} -o {out}",
        "export {run} -o {out} --form 2023",
        "report {run} -o {out}/report.html",
    ],
)
def test_commands_report_a_full_disk_and_then_work(run, corpus, tmp_path, monkeypatch, command):
    def raise_quota_error(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    seldkit.score(run)
    arguments = command.format(run=run, corpus=corpus, out=tmp_path).split()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_quota_error)
        try:
            message = invoke_cli(*arguments, status=1).output  # predict prints the failure of each recording
        except SeldError as error:
            message = str(error)
    assert f"Cannot write {tmp_path}/" in message and "Free some space" in message
    assert {path.name for path in read_files(tmp_path)} <= {LEDGER}
    invoke_cli(*arguments)


def test_partial_files_are_removed_unless_their_process_is_running(tmp_path):
    host = os.uname().nodename
    names = [f".{host}@{os.getpid()}@0.part", ".other-host@1@0.part", f".{host}@{2**22 + 1}@0.part", ".other@1@0.part"]
    for name in names:
        (tmp_path / name).touch()
    os.utime(tmp_path / names[-1], (0, 0))
    write_text(tmp_path / "a", "")
    assert {path.name for path in tmp_path.iterdir()} == {"a", *names[:2]}


@pytest.mark.parametrize("second_name", ["ZOOM0001.wav", "day2/ZOOM0001.wav", "ZOOM0001.WAV"])
def test_predict_keeps_the_results_of_another_recording(run, corpus, tmp_path, second_name):
    audio, out = Path(shutil.copy(find_file(corpus, NAMES[6]), tmp_path / "ZOOM0001.wav")), tmp_path / "out"
    seldkit.predict(run, audio, out)
    seldkit.predict(run, audio, out, settings={"threshold": 0.05})
    before = read_files(out)
    (audio := tmp_path / second_name).parent.mkdir(exist_ok=True)
    shutil.copy(find_file(corpus, NAMES[7]), audio)
    with pytest.raises(SeldError, match="another recording"):
        seldkit.predict(run, audio, out)
    assert read_files(out) == before
    seldkit.predict(run, audio, out, force=True)
    assert (out / "ZOOM0001.csv").read_bytes() != before[out / "ZOOM0001.csv"]


@pytest.mark.parametrize(
    "command",
    [
        "export {run} -o {labels} --form labels-2024",
        "predict --run {run} {corpus}/foa_dev/dev-test-x -o {labels}",
        "report {run} -o {run}/best.pt",
        "plot fold4_room8_mix001 --run {run} -o {labels}/fold4_room8_mix001.csv",
        "manifest {corpus} -o {labels}/fold4_room8_mix001.csv",
        "manifest {corpus} -o {run}/run.json",
        "train --model swift --cache {cache} --steps 1 --out {labels}",
    ],
)
@pytest.mark.slow
def test_no_command_overwrites_foreign_files(run, corpus_copy, cache, command):
    before = read_files(corpus_copy), (run / "best.pt").read_bytes(), (run / "run.json").read_bytes()
    paths = {"run": run, "corpus": corpus_copy, "labels": corpus_copy / "metadata_dev/dev-test-x", "cache": cache}
    with pytest.raises(SeldError, match=r"is kept|never replaces|holds files"):
        invoke_cli(*(word.format(**paths) for word in command.split()))
    assert (read_files(corpus_copy), (run / "best.pt").read_bytes(), (run / "run.json").read_bytes()) == before


@pytest.mark.slow
def test_predictions_are_not_labels_and_corrections_are_kept(run, corpus, tmp_path_factory):
    field = tmp_path_factory.mktemp("field")
    shutil.copy(find_file(corpus, NAMES[6]), field / "take.wav")
    for out in (field / "predictions", field):
        seldkit.predict(run, field, out)
        listed = load_corpus([field])
        assert [(r.split, r.labels) for r in listed.recordings] == [("eval", "")]
        assert listed.classes_assumed and "seldkit's predictions" in listed.notes[0]
    (field / "m.csv").write_text("recording,split,foa,labels\ntake,train,take.wav,predictions/take.csv\n")
    with pytest.raises(SeldError, match="seldkit wrote predictions there"):
        load_corpus([field / "m.csv"])

    (field / "take.csv").write_text("corrected")
    with pytest.raises(SeldError, match="has been changed since"):
        seldkit.predict(run, field, field)
    assert (field / "take.csv").read_text() == "corrected"
    seldkit.predict(run, field, field, force=True)
    assert (field / "take.csv").read_text() == (field / "predictions/take.csv").read_text()
    assert (field / "take.csv.bak").read_text() == "corrected"


@pytest.mark.slow
def test_an_edited_prediction_in_a_run_is_neither_scored_nor_lost(cache, tmp_path):
    run = train_tiny_run(cache, tmp_path / "run")
    scores, file = seldkit.score(run), run.path / f"predictions/{NAMES[6]}.csv"
    file.write_text("")
    with pytest.raises(SeldError, match="has been changed since"):
        seldkit.score(run)
    assert file.read_text() == ""
    assert seldkit.score(run, force=True) == scores


@pytest.mark.slow
def test_cache_keeps_its_corpus_and_pruning_keeps_referenced_arrays(corpus_copy, tmp_path):
    cache = build_cache(corpus_copy, tmp_path / "cache")
    run = train_tiny_run(cache, tmp_path / "run")
    write_recording(tmp_path / "second", NAMES[0], seed=70)
    for sources in (tmp_path / "second", corpus_copy / "foa_dev/dev-train-x"):
        with pytest.raises(SeldError, match="would stop listing"):
            build_cache(sources, cache)
    assert open_cache(cache).recordings == NAMES

    build_cache(corpus_copy, cache, model=None, features=["mel"], settings={"mel.bands": 32})
    build_cache(tmp_path / "second", cache, model=None, features=["mel"], settings={"mel.bands": 48}, force=True)
    assert len(seldkit.prune_cache(cache, old_variants=True, delete=True)) == 8 + 1  # the 32 bands, and their record
    assert build_cache(corpus_copy, cache, force=True).counts["computed"] == 0

    write_wav(find_file(corpus_copy, NAMES[0]), make_noise(3, 99))
    build_cache(corpus_copy, cache)
    before = len(seldkit.prune_cache(cache))
    shutil.rmtree(run.path)
    assert len(seldkit.prune_cache(cache)) == before + 3


@pytest.mark.slow
def test_a_read_only_run_is_reported_elsewhere(cache, tmp_path, monkeypatch):
    run = train_tiny_run(cache, tmp_path / "run")
    before, access = read_files(run.path), os.access  # permissions do not apply to root, so mock them
    monkeypatch.setattr(os, "access", lambda path, mode, **options: path != run.path and access(path, mode, **options))
    assert "By class" in seldkit.report(run, tmp_path / "a.html").read_text()
    assert read_files(run.path) == before
