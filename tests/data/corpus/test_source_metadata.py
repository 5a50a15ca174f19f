"""Source metadata is declared or unambiguous, and applies only to its source."""

import numpy as np
import pytest
import soundfile

import seldkit
from seld_data.cache import open_cache
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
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


def load_splits(*sources, **options):
    return {recording.id: recording.split for recording in load_corpus(sources, **options).recordings}


def convert_to_fuma(corpus, suffix=".wav", **options):
    for path in list(corpus.glob("foa_dev/*/*.wav")):
        samples = soundfile.read(path)[0][:, [0, 3, 1, 2]] * [2**-0.5, 1, 1, 1]
        path.unlink()
        write_wav(path.with_suffix(suffix), samples, **options)
    return corpus


def assert_matches_acn(location, cache, name=NAMES[0]):
    np.testing.assert_allclose(open_cache(location).read(name, "iv"), open_cache(cache).read(NAMES[0], "iv"), atol=5e-3)


def test_conflicting_declarations_are_rejected(root):
    (create_empty_files(root, "inner/a") / "seldkit.toml").write_text('order = "fuma"')
    (root / "inner/seldkit.toml").write_text('audio.order = "ACN"')
    with pytest.raises(SeldError, match=r"gives order as fuma, but .*inner/seldkit\.toml gives it as acn"):
        load_corpus([root])


@pytest.mark.slow
def test_channel_order_is_stored_per_source(corpus_copy, cache, root):
    build_cache(
        convert_to_fuma(corpus_copy), root / "cache", model=None, features=["mel"], settings={"audio.order": "fuma"}
    )
    write_recording(root / "more", "fold1_room1_mix001", seed=70)
    moved = corpus_copy.rename(root / "moved")
    build_cache([moved, root / "more"], root / "cache")
    assert_matches_acn(root / "cache", cache)
    assert [r.metadata.order for r in open_cache(root / "cache").entries.values()] == [None] + ["fuma"] * 8
    assert "order=fuma" in invoke_cli("cache", "info", root / "cache").stdout

    run = train_tiny_run(root / "cache", root / "run")
    with pytest.raises(SeldError, match=r"the order of .* is (unclear|ambiguous)"):
        seldkit.Predictor(run)(find_file(moved, NAMES[6]))


@pytest.mark.slow
def test_b_format_header_sets_channel_order(corpus_copy, cache, root):
    for path in convert_to_fuma(corpus_copy, format="WAVEX").glob("foa_dev/*/*.wav"):
        content = bytearray(path.read_bytes())
        content[44:60] = bytes.fromhex("01000000 2107 d311 8644 c8c1ca000000")
        path.write_bytes(content)
    build_cache(corpus_copy, root / "cache")
    assert_matches_acn(root / "cache", cache)
    assert "fuma" in invoke_cli("manifest", corpus_copy, "-o", root / "m.csv").stdout
    write_recording(corpus_copy, "fold1_room1_mix001", seed=70)
    with pytest.raises(SeldError, match="Within one source, the order"):
        build_cache(corpus_copy, root / "cache")


def test_unit_and_frame_length_are_per_source(root):
    rows = {"real": "1,0,0,9,0,180", "scaper": "1,0,0,9,0,2.35", "whole": "1,0,0,9,0,2\n2,0,0,9,0,12"}
    rows["fast"] = "\n".join(f"{frame},0,0,9,0,150" for frame in range(100, 105))
    for seed, (name, text) in enumerate(rows.items()):
        write_recording(root / name, name, seed=seed)
        find_file(root / name, name, "metadata").write_text(text)
    (root / "fast/seldkit.toml").write_text("frame_ms = 20")
    cache = build_cache([root / name for name in rows], root / "cache").cache
    assert [cache.labels(name).distance[-1] for name in rows] == [1.8, 2.35, 12, 1.5]
    assert cache.labels("fast").frame.tolist() == [20]
    with pytest.raises(SeldError, match=r"real\.csv"):
        build_cache([root / name for name in rows], root / "cache", settings={"labels.distance_unit": "m"})


def test_manifest_must_match_declared_split(root):
    seldkit.write_manifest(create_empty_files(root / "takes", "hall/a"), root / "manifest.csv")
    (root / "takes/hall/seldkit.toml").write_text('split = "test"')
    with pytest.raises(SeldError, match=r"gives split as train, but .*seldkit.toml gives it as test"):
        load_splits(root / "manifest.csv")


def test_stored_setting_is_reported_and_can_be_cleared(corpus_copy, root, caplog):
    wrong = {"labels.columns": "frame,class,source,azimuth,elevation,distance_m,onscreen"}
    for settings in (wrong, {}):
        with pytest.raises(SeldError):
            build_cache(corpus_copy, root / "cache", settings=settings)
    assert caplog.text.count("Clear it with `settings={'labels.columns': ''}`") == 1
    assert build_cache(corpus_copy, root / "cache", settings={"labels.columns": ""}).counts["failed"] == 0
    assert build_cache(corpus_copy, root / "cache").counts["computed"] == 0
