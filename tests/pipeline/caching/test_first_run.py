"""`make features` on a new corpus: the estimate, the order of jobs, and omitted features."""

import json
import logging
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import seldkit
from seld_data.errors import SeldError
from seld_pipeline.caching import scheduling
from seld_pipeline.caching.maintenance import get_disk_size, list_arrays
from seldkit.caching import CachingFailed
from seldkit.sweep import read_sweep, steps
from support import NAMES, TINY, build_cache, invoke_cli, run_command, train_tiny_run, write_video_file


def list_cached_features(cache):
    return {Path(path).parent.name for path in list_arrays(cache)}


def add_videos(corpus):
    first = write_video_file(corpus / f"video_dev/{NAMES[0]}.mp4", [np.zeros((18, 36, 3), np.uint8)], rate=1)
    for name in NAMES[1:]:
        first.with_stem(name).write_bytes(first.read_bytes())


@pytest.mark.slow
def test_audio_is_cached_first_and_despite_video_failure(corpus_copy, tmp_path, monkeypatch, caplog):
    add_videos(corpus_copy)
    (tmp_path / "junk.pth").write_text("junk")
    kinds, run_jobs = [], scheduling.run_jobs
    caplog.set_level(logging.INFO, "seldkit")

    def record_job_kinds(jobs, config):
        assert len(caplog.messages) == 2
        kinds.extend(job.kind for job in jobs)
        return run_jobs(jobs, config)

    monkeypatch.setattr(scheduling, "run_jobs", record_job_kinds)
    with pytest.raises(CachingFailed) as failure:
        build_cache(
            corpus_copy, tmp_path / "c", model=None, features=["mel", "yolox"], detector_weights=tmp_path / "junk.pth"
        )
    assert kinds.index("video") == 16
    assert failure.value.outcome.summary == "audio cached for 8 recordings, video failed for 8"
    assert failure.value.outcome.counts["audio_only"] == 8
    estimate = re.fullmatch(
        r"Audio: mel of 8 recordings \(35 s\) will take (\d+) MB and roughly 1 s.*", caplog.messages[0]
    )
    megabytes = sum(map(get_disk_size, list_arrays(tmp_path / "c"))) / 1e6
    assert int(estimate[1]) == pytest.approx(megabytes + 0.5, abs=0.7)  # the estimate is rounded up
    assert "`without=['video']`" in caplog.messages[1]


@pytest.mark.slow
def test_features_can_be_omitted_or_dropped_unless_referenced(corpus_copy, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    add_videos(corpus_copy)
    invoke_cli("features", corpus_copy, "--without", "video,VQT,ipd", "--workers", 1)
    cache = tmp_path / "features_cache"
    assert list_cached_features(cache) == {"mel", "iv", "magnitude", "labels"}
    run = train_tiny_run(cache, "run")
    assert "Would delete 9 items" in invoke_cli("cache", "prune", "--drop", "magnitude").stdout
    invoke_cli("cache", "prune", "--drop", "magnitude,iv", "--yes")
    assert list_cached_features(cache) == {"mel", "iv", "labels"}
    assert "Runs read iv" in caplog.text
    assert "magnitude" not in invoke_cli("cache", "info").stdout
    assert "0 damaged" in invoke_cli("cache", "verify").stdout
    assert seldkit.score(run)["recordings"] == 2
    for names in ("labels", "mell"):
        with pytest.raises(SeldError, match="cannot be dropped"):
            seldkit.prune_cache(drop=names)
    with pytest.raises(SeldError, match="no feature is left"):
        build_cache(corpus_copy, cache, without=["mel", "iv"])


def test_a_sweep_reuses_the_cache_that_make_filled(corpus, corpus_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_cache("corpus", "features_cache")
    corpora = f'corpora.same = "./corpus/"\ncorpora.other = {json.dumps(str(corpus))}'
    Path("s.toml").write_text(f'models = ["swift"]\n{corpora}')
    sweep = read_sweep(Path("s.toml"))
    cache_paths = [str(sweep.cache_paths[name]) for name in ("same", "other")]
    assert cache_paths == ["features_cache", "features_cache/other"]
    assert [steps._has_cached_features(sweep, trial) for trial in sweep.trials] == [True, False]


@pytest.mark.parametrize(
    ("data", "sources"),
    [
        ("@/a @/it's$(id)", ["@/a", "@/it's$(id)"]),
        ("@/a b", ["@/a b"]),
        ("@/c:d", ["@/c:d"]),
        ("@/a b:@/it's$(id):@/a", ["@/a b", "@/it's$(id)", "@/a"]),
        ("@/not there", ["@/not there"]),
    ],
)
def test_make_takes_several_sources(tmp_path, data, sources):
    for name in ("a", "a b", "c:d", "it's$(id)"):
        (tmp_path / name).mkdir()
    make = ["make", "-n", "-o", ".venv/.installed", "--no-print-directory", "features"]
    line = subprocess.check_output([*make, f"DATA={data.replace('@', str(tmp_path))}"], cwd=Path(__file__).parents[3])
    words = subprocess.check_output(["sh", "-c", b"printf '%s\\n' " + line.strip()], text=True).splitlines()
    assert words[2 : words.index("--cache")] == [source.replace("@", str(tmp_path)) for source in sources]


@pytest.mark.slow
def test_interpreter_shutdown_prints_nothing(cache, tmp_path):
    result = run_command("train", "--model", "swift", "--cache", cache, "--out", tmp_path / "run", *TINY)
    assert result.returncode == 0 and "leaked" not in result.stderr
    assert run_command("score", "--run", tmp_path / "none").stderr.splitlines()[-1].startswith("Error: ")
