import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from model_factory import build_test_model
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_pipeline.extractor import resolve_variant
from seldkit import Predictor, SeldModel, StreamingPredictor, load_pretrained_model
from support import make_noise

ALL_ROWS = {"threshold": 0}  # every class is then active in every frame


def build_seeded_model(recipe, format="foa", **settings):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build_test_model(recipe, format, classes=2, **settings).eval()


@pytest.fixture(scope="module")
def swift():
    return build_seeded_model("swift", **{"options.width": 4})


def make_scene(seconds, sample_rate=24_000, seed=0):
    """Noise whose level changes in each channel every 0.1 s or more."""
    samples = make_noise(seconds * sample_rate / 24_000, seed)
    gains = np.random.default_rng(seed).uniform(0.8, 1.2, (len(samples) // 3_000 + 1, 4)) * [1, 0.5, 0.5, 0.5]
    return samples * gains.repeat(3_000, 0)[: len(samples)].astype(np.float32)


def stream_samples(stream, samples, seed=0, max_chunk=20_000):
    """Return the rows with their confidence as a last column, and the track updates."""
    generator, position, tables, updates = np.random.default_rng(seed), 0, [], []
    while True:
        size = generator.choice([0, 1, generator.integers(max_chunk)], p=[0.1, 0.1, 0.8])
        is_last = position >= len(samples)
        events = stream.flush_buffer() if is_last else stream.process_chunk(samples[position : position + size])
        tables.append(np.column_stack([events.table, stream.confidence]))
        updates += stream.track_updates
        position += size
        if is_last:
            return np.concatenate(tables), updates


def assert_stream_equals_offline(model, samples, sample_rate=24_000, settings=ALL_ROWS, **options):
    expected = Predictor(model, settings=settings, **options)(samples, sample_rate=sample_rate)
    table, updates = stream_samples(StreamingPredictor(model, sample_rate, settings=settings, **options), samples)
    assert len(table) and table[:, :3].tolist() == expected.events.table[:, :3].tolist()
    np.testing.assert_allclose(Events(table[:, :6]).vectors, expected.events.vectors, atol=0.01)
    np.testing.assert_allclose(table[:, 6], expected.confidence, atol=1e-3)
    ends = sorted((update.id, update.label, update.start, update.time) for update in updates if update.type == "end")
    assert ends == [(span.id, span.label, span.start, span.end) for span in expected.spans]


@pytest.mark.parametrize(("seconds", "sample_rate"), [(0.1, 24_000), (1.6, 48_000), (3.21, 8_000), (12.34, 44_100)])
def test_stream_gives_the_offline_rows_and_events(swift, seconds, sample_rate):
    assert_stream_equals_offline(swift, make_scene(seconds, sample_rate), sample_rate)


@pytest.mark.parametrize("order", ["fuma", "horizontal"])
def test_stream_converts_channels_like_a_file(swift, order):
    samples = (np.tile(make_scene(2.5, 16_000), 2) * 2**15).astype(np.int16)
    settings = ALL_ROWS | {"audio.order": order, "audio.channels": "5,2,3,4", "rotations": 2}
    assert_stream_equals_offline(swift, samples, 16_000, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "format", "settings"),
    [
        *((recipe, "foa", {}) for recipe in ("accdoa", "conformer", "einv2", "mixer", "seldnet-attn")),
        *((recipe, "mic", {}) for recipe in ("swift", "seldnet", "dsc", "stft-baseline")),
        ("seldnet-2025", "stereo", {}),
        ("seldnet", "foa", {"foa": ["salsa"], "clip": 160}),
    ],
)
def test_audio_only_recipes_stream(recipe, format, settings):
    model, samples = (
        build_seeded_model(recipe, format, **settings),
        make_scene(10.7)[:, : 2 if format == "stereo" else 4],
    )
    stated = {"audio.array": "mic"} if format == "mic" else {}
    assert_stream_equals_offline(model, samples, settings=ALL_ROWS | stated)
    assert_rows_arrive_within_latency(model, samples[:72_000], 24_000, 2.5, ALL_ROWS | stated)


@pytest.mark.slow
def test_tagger_models_stream(reference):
    weights = reference / "data/weights/mn10_as_mAP_471.pt"
    samples, sample_rate = soundfile.read(reference / "data/recordings/starss_room6.wav", dtype="float32")
    assert_stream_equals_offline(load_pretrained_model("starss", tagger_weights=weights), samples, sample_rate, {})
    config = build_seeded_model("swift-pretrained").config
    variant, _ = resolve_variant(config.variants["tagger"].feature, {}, given=weights)
    model = SeldModel(replace(config, variants={"tagger": variant}))
    assert_stream_equals_offline(model, make_scene(9.3), tagger_weights=weights)


@pytest.mark.slow
def test_real_guitar_is_one_track_that_passes_the_piano(reference):
    model = load_pretrained_model("starss", tagger_weights=reference / "data/weights/mn10_as_mAP_471.pt")
    spans = Predictor(model)(reference / "data/recordings/starss_room6.wav").spans
    guitar, piano = (span.trajectory[:, 1] for span in spans if span.label == "musical instrument")
    assert (guitar[0], guitar[-1]) == pytest.approx((-116, 101), abs=20)
    assert piano == pytest.approx(-27, abs=20)


def assert_rows_arrive_within_latency(model, samples, sample_rate, latency, settings=ALL_ROWS):
    stream = StreamingPredictor(model, sample_rate, latency=latency, settings=settings)
    assert stream.latency_seconds <= (latency or np.inf)
    frame_count, delays, chunk_size = 0, [], sample_rate // 500
    for stop in range(chunk_size, len(samples), chunk_size):
        frame_count = stream.process_chunk(samples[stop - chunk_size : stop]).end or frame_count
        delays.append(stop / sample_rate - frame_count / 10)  # of the first frame that is still missing
    assert frame_count and max(delays) <= stream.latency_seconds
    return stream.latency_seconds - max(delays)


@pytest.mark.parametrize(
    ("sample_rate", "latency"), [(24_000, 0.15), (44_100, 0.5), (8_000, 1), (48_000, 3), (24_000, None)]
)
def test_stated_latency_is_a_tight_bound(swift, sample_rate, latency):
    samples = make_scene((latency or 6) + 3, sample_rate)
    assert assert_rows_arrive_within_latency(swift, samples, sample_rate, latency) < 0.06


@pytest.mark.parametrize("latency", [0.5, None])
def test_no_row_depends_on_audio_after_the_stated_latency(swift, latency):
    """The later audio is 100 dB louder, so that it would also raise the floor of mel."""
    samples, change_seconds, tables = make_scene(9, 48_000) * 1e-3, 7.77, []
    changed = np.concatenate([samples[: int(change_seconds * 48_000)], make_scene(1, 48_000, seed=1) * 100])
    for audio in (samples, changed):
        stream = StreamingPredictor(swift, 48_000, latency=latency, settings=ALL_ROWS)
        tables.append(np.concatenate([stream.process_chunk(audio).table, stream.flush_buffer().table]))
    original, modified = (table[table[:, 0] / 10 + stream.latency_seconds <= change_seconds] for table in tables)
    assert len(original) >= 20
    np.testing.assert_array_equal(original, modified)
    assert not np.array_equal(*(table[table[:, 0] == 78, 3] for table in tables))


def test_chunk_sizes_do_not_change_a_low_latency_stream(swift):
    samples = make_scene(3, 16_000)
    first, second = (
        stream_samples(StreamingPredictor(swift, 16_000, latency=0.5, settings=ALL_ROWS), samples, seed, max_chunk)
        for seed, max_chunk in ((1, 300), (2, 30_000))
    )
    np.testing.assert_array_equal(first[0], second[0])
    assert first[1] == second[1]


def test_non_finite_samples_are_replaced_by_zeros(swift, caplog):
    samples = make_scene(4)
    samples[30_000:50_000] = 0
    corrupted = samples.copy()
    corrupted[30_000:50_000] = [np.nan, np.inf, -np.inf, np.nan]
    expected, actual = (
        stream_samples(StreamingPredictor(swift, 24_000, settings=ALL_ROWS), audio)[0] for audio in (samples, corrupted)
    )
    np.testing.assert_array_equal(actual, expected)
    assert caplog.text.count("NaN or infinite") == 1


def test_caller_may_reuse_its_buffer(swift):
    samples, buffer, tables = make_scene(2), np.empty((4_800, 4), np.float32), []
    stream = StreamingPredictor(swift, 24_000, settings=ALL_ROWS)
    for buffer[:] in np.split(samples, 10):
        tables.append(stream.process_chunk(buffer).table)
    expected = stream_samples(StreamingPredictor(swift, 24_000, settings=ALL_ROWS), samples)[0][:, :6]
    np.testing.assert_array_equal(np.concatenate([*tables, stream.flush_buffer().table]), expected)


@pytest.mark.slow
def test_memory_does_not_grow(swift):
    stream, chunk, sizes = StreamingPredictor(swift, 24_000, settings=ALL_ROWS), make_scene(16), []
    stream.process_chunk(chunk)
    tracemalloc.start()
    for _ in range(12):
        stream.process_chunk(chunk)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[2] < 50_000  # the activations alone of that audio are 100 kB


def test_invalid_input_is_rejected(swift):
    for latency in (0.1, np.nan, -1):
        with pytest.raises(SeldError, match=r"number of seconds from 0\.15"):
            StreamingPredictor(swift, 24_000, latency=latency)
    with pytest.raises(SeldError, match="sample_rate is in hertz"):
        StreamingPredictor(swift, 48)
    with pytest.raises(SeldError, match="needs video"):
        StreamingPredictor(build_test_model("swift-av"), 24_000)
    stream, samples = StreamingPredictor(swift, 24_000), make_scene(0.05)
    for chunk, message in (
        (samples.T, "Transpose"),
        (samples[:, :2], "has 2 channels"),
        (samples * 1e5, "far outside"),
    ):
        with pytest.raises(SeldError, match=message):
            stream.process_chunk(chunk)
    stream.process_chunk(samples)
    with pytest.raises(SeldError, match="the first had 4"):
        stream.process_chunk(samples[:, :3])
    assert len(stream.flush_buffer()) == len(stream.flush_buffer()) == 0
    with pytest.raises(SeldError, match="has ended this stream"):
        stream.process_chunk(samples)


def test_audio_of_another_format_is_rejected(swift):
    with pytest.raises(SeldError, match="The stream sounds like four capsules"):
        StreamingPredictor(swift, 24_000).process_chunk(np.tile(make_noise(11)[:, :1], 4))
