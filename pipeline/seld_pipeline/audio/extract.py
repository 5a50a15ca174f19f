"""Run audio extractors over a recording."""

import numbers
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import numpy as np

from seld_data.errors import SeldError
from seld_data.features import check_settings, configure_feature, find_feature
from seld_data.microphones import get_channel_count
from seld_data.settings import Interval, Settings
from seld_data.units import LABEL_RATE, SAMPLE_RATE
from seld_pipeline.audio.arrays import ArrayBackend, get_array_backend
from seld_pipeline.audio.blocks import iter_blocks
from seld_pipeline.audio.files import SilentZFiller, convert_channels, open_audio, validate_channel_selection
from seld_pipeline.extractor import Extractor, make_extractor, resolve_variant
from seld_pipeline.threads import limit_to_one_thread

_WORKING_BYTES = 30 << 20
_SAMPLE_RATES = Interval(1_000, 1_000_000)


def iter_audio_feature_rows(
    chunks: Iterable[np.ndarray],
    sample_count: int,
    extractors: Sequence[Extractor],
    arrays: ArrayBackend,
    dtype: str = "float16",
) -> Generator[list[np.ndarray], None, None]:
    """For each block, every extractor's next (row, *shape) rows, as `dtype` unless the feature's dtype is wider."""
    dtypes = [np.promote_types(dtype, extractor.variant.dtype).name for extractor in extractors]
    # Freeing this untouched array raises glibc's dynamic trim threshold (twice the largest freed allocation), which
    # avoids page faults for each block's arrays (up to 3x the CPU time) without changing an allocator setting.
    np.empty(_WORKING_BYTES, np.uint8)
    # On block-sized arrays, threads and NumPy's buffering only add overhead.
    with limit_to_one_thread(), np.errstate():  # leaving errstate also restores the buffer's size
        np.setbufsize(256)
        for block in iter_blocks(chunks, sample_count, arrays):
            yield [e.compute_rows(block, row_dtype) for e, row_dtype in zip(extractors, dtypes, strict=True)]


def extract(
    audio: np.ndarray | Path | str,
    names: Sequence[str],
    settings: Settings | None = None,
    device: str = "cpu",
    *,
    sample_rate: float | None = None,
    format: str | None = None,
) -> dict[str, np.ndarray]:
    """Compute audio features without a cache.

    Args:
        audio: a file, or an array of floats from -1 to 1 shaped (samples, channels).
        names: built-in names such as "mel", or custom features as "module:Class".
        settings: such as {"mel.bands": 128, "audio.order": "fuma"}.
        device: "cpu", or a torch device such as "cuda".
        sample_rate: in hertz. Required for an array, and not allowed for a file.
        format: "stereo" for two channels. "foa" or "mic" only checks that the features suit the audio.

    Returns:
        For each name, float32 rows shaped (row, *shape), where shape is (channel, bin) for most features. The audio
        is first resampled to 24 kHz, and has one row for every hop of the feature.
    """
    overrides = check_settings((settings or {}) | ({"audio.array": "stereo"} if format == "stereo" else {}))
    if overrides.get("audio.array") == "mic":  # the default array, which is not a setting of the features
        del overrides["audio.array"]
    names, count = [names] if isinstance(names, str) else names, get_channel_count(overrides.get("audio.array", "foa"))
    for name in names:
        find_feature(name, format or ("mic" if "audio.array" in overrides else None))
    features = [configure_feature(name, overrides) for name in names]
    if non_audio := [feature.name for feature in features if feature.source != "audio"]:
        raise SeldError(f"{non_audio[0]} is not an audio feature. Cache it with `seldkit.cache_features`.")
    read_options = overrides.get("audio.order", ""), overrides.get("audio.channels", ""), count
    if isinstance(audio, str | Path):
        if sample_rate is not None:
            raise SeldError(f"{audio} states its own sample rate. Give sample_rate only with an array.")
        file = open_audio(str(audio), *read_options)
        chunks: Iterable[np.ndarray] = file.iter_chunks()
        samples = file.samples
    else:
        array = convert_array_to_model_audio(np.asarray(audio), sample_rate, *read_options)
        chunks, samples = [array], len(array)
    extractors = [make_extractor(*resolve_variant(feature, overrides)) for feature in features]
    results = [np.empty((samples // e.variant.hop, *e.variant.shape), np.float32) for e in extractors]
    unfilled = list(results)
    for parts in iter_audio_feature_rows(chunks, samples, extractors, get_array_backend(device), "float32"):
        for index, rows in enumerate(parts):
            unfilled[index][: len(rows)] = rows
            unfilled[index] = unfilled[index][len(rows) :]
    return {e.name: e.postprocess_rows(rows) for e, rows in zip(extractors, results, strict=True)}


def validate_sample_rate(rate: float) -> None:
    if not (isinstance(rate, numbers.Real) and float(rate) in _SAMPLE_RATES):
        raise SeldError(f"sample_rate is in hertz, {_SAMPLE_RATES}; got {rate!r}.")


def convert_array_to_model_audio(
    audio: np.ndarray, sample_rate: float | None, order: str, channels: str, channel_count: int
) -> np.ndarray:
    """Validate `audio`, select and convert its channels, and resample it to 24 kHz."""
    if sample_rate is None:
        raise SeldError("An array does not state its sample rate. Give it, as in sample_rate=48000.")
    validate_sample_rate(sample_rate)
    if audio.ndim != 2 or audio.dtype.kind != "f" or len(audio) * LABEL_RATE < sample_rate:
        raise SeldError(
            f"Expected 0.1 s or more of floats shaped (samples, channels), not {audio.dtype} {audio.shape}."
        )
    validate_channel_selection("The array", audio.shape[1], channels, channel_count)
    audio = convert_channels(audio, order, channels)
    if sample_rate != SAMPLE_RATE:
        import soxr

        sample_count = int(len(audio) * SAMPLE_RATE // sample_rate)
        audio = soxr.resample(audio.astype(np.float32, copy=False), sample_rate, SAMPLE_RATE)[:sample_count]
    return SilentZFiller(order).process_chunk(audio)
