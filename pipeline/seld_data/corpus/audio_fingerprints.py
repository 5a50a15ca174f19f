"""Finds copies of a recording by its audio fingerprint, regardless of name, sample rate, level or file type.

A fingerprint (see `seld_pipeline.audio.fingerprinting`) is a 1-D int32 array of the times, in ticks, of the peaks of
the pressure envelope in one narrow, low band: about twenty per second. The times depend on the room and the background
noise as well as on the sources, so only copies share them.

Each sequence of gaps between peaks is hashed, and equal hashes give a candidate pair of recordings with a time offset.
The pair is a copy if, at that offset, their peaks match throughout the overlap, or if the passages that they share at
all offsets together are long, as after cutting, reordering or splicing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

TICKS_PER_SECOND = 4_000
_GAP_COUNT = 6  # per hash
_GAP_STEP = 16  # ticks to which a hashed gap is rounded
_MAX_CANDIDATES = 32  # per hash, so that a common pattern cannot make the search quadratic
_TOLERANCE = 12  # ticks between two matching peaks
_PROBES = 64  # peaks that are compared, spread evenly over the overlap
_MIN_MATCH_FRACTION = 0.6  # the fraction of peaks that must match; about 0.14 match by chance
_HASHED_PEAKS = 8  # peaks that match whenever the hashes do, so they are no evidence
_HASH_MULTIPLIER = 0x2545_F491_4F6C_DD1D  # combines two integers into one hash
_MIN_PASSAGE_HASHES = 6  # equal hashes at one offset that make a shared passage
_MAX_PASSAGE_GAP = 3 * TICKS_PER_SECOND  # between the hashes of one passage
_MIN_SHARED_FRACTION = 0.4  # of the shorter recording's peaks, in shared passages
_SHARED_PEAK_BOUNDS = 100, 400  # about 5 s is never a copy by this rule, and about 20 s always is
_MAX_PERIOD = 5 * TICKS_PER_SECOND  # of a periodic sound; a longer one is a looped recording
_BATCH_SIZE = 4_096  # candidates that are verified together


class _PeakIndex:
    """The fingerprints of many recordings on one time axis, on which recording i starts at i * 2**32 ticks."""

    def __init__(self, fingerprints: Sequence[np.ndarray]) -> None:
        counts = [len(fingerprint) for fingerprint in fingerprints]
        self.bounds = np.cumsum([0, *counts])
        self.times = np.concatenate(fingerprints).astype(np.int64) + np.repeat(np.arange(len(counts)) << 32, counts)

    @cached_property
    def _all_hashes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted hashes of all gap sequences, their start times, and the indices of those that recur."""
        gaps = np.diff(self.times)
        steps, count = np.minimum(gaps // _GAP_STEP, 63), max(0, len(gaps) - _GAP_COUNT + 1)
        keys = sum(steps[i : i + count] << (6 * i) for i in range(_GAP_COUNT))
        starts = np.flatnonzero(self.times[:count] >> 32 == self.times[_GAP_COUNT:] >> 32)
        packed = np.sort(np.asarray(keys)[starts].astype(np.uint64) << np.uint64(28) | starts.astype(np.uint64))
        keys, times = (packed >> np.uint64(28)).astype(np.int64), self.times[packed & np.uint64(2**28 - 1)]
        return keys, times, np.flatnonzero((keys[1:] == keys[:-1]) & (times[1:] >> 32 == times[:-1] >> 32))

    def find_loop_periods(self) -> dict[int, int]:
        """For each recording that repeats one passage throughout, the passage's length in ticks."""
        _, times, recurs = self._all_hashes
        recordings, periods = times[recurs] >> 32, times[recurs + 1] - times[recurs]
        _, selected, counts = np.unique((recordings << 32) + periods // _GAP_STEP, True, return_counts=True)
        selected = selected[counts >= _MIN_PASSAGE_HASHES][::-1]  # so that the shortest period is the last
        recordings, periods = recordings[selected], periods[selected]
        is_loop = self.compute_peak_match_fractions(periods, self, recordings) >= _MIN_MATCH_FRACTION
        return dict(zip(recordings[is_loop].tolist(), periods[is_loop].tolist(), strict=True))

    @cached_property
    def hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted hashes that identify a passage, and the start time of each."""
        keys, times, recurs = self._all_hashes
        # A sequence that soon recurs belongs to a periodic sound, which other recordings may share. Of a sequence that
        # recurs later, the first occurrence is kept.
        is_unique = np.ones(len(keys), bool)
        is_unique[recurs + 1] = is_unique[recurs[times[recurs + 1] - times[recurs] < _MAX_PERIOD]] = False
        return keys[is_unique], times[is_unique]

    def compute_peak_match_fractions(self, shifts: np.ndarray, other: "_PeakIndex", partners: np.ndarray) -> np.ndarray:
        """For each candidate, the fraction of overlapping peaks that recording `partners` has `shifts` ticks later."""
        first = self.times.searchsorted(other.times[other.bounds[partners]] - shifts - _TOLERANCE)
        last = self.times.searchsorted(other.times[other.bounds[partners + 1] - 1] - shifts + _TOLERANCE)
        probes = first[:, None] + np.arange(_PROBES) * (last - first)[:, None] // _PROBES  # (candidate, probe)
        expected = self.times[np.minimum(probes, len(self.times) - 1)] + shifts[:, None]
        found = other.times[np.minimum(other.times.searchsorted(expected - _TOLERANCE), len(other.times) - 1)]
        return (np.abs(found - expected) <= _TOLERANCE).mean(1) - _HASHED_PEAKS / np.maximum(last - first, 1)


def _find_equal_peak_hashes(queries: _PeakIndex, targets: _PeakIndex) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair of equal hashes: a key of its two recordings and their offset, and its time on each axis.

    The result is sorted by key, then by time.
    """
    (keys, times), (other_keys, other_times) = queries.hashes, targets.hashes
    first = other_keys.searchsorted(keys)
    counts = np.minimum(other_keys.searchsorted(keys, "right") - first, _MAX_CANDIDATES)
    query_times = np.repeat(times, counts)
    target_times = other_times[np.repeat(first - (counts.cumsum() - counts), counts) + np.arange(len(query_times))]
    if targets is queries:
        differs = query_times != target_times
        query_times, target_times = query_times[differs], target_times[differs]
    # Chance gives single hashes at scattered shifts, which are dropped, and a copy gives many at one. A recording's
    # offset on its axis is part of the shift, so the query recording and the shift also determine the partner.
    votes = (query_times >> 32) * _HASH_MULTIPLIER + (target_times - query_times) // _GAP_STEP
    order = votes.argsort()
    repeated = np.flatnonzero(np.diff(votes[order]) == 0)
    order = order[np.union1d(repeated, repeated + 1)]
    order = order[np.lexsort((query_times[order], votes[order]))]
    return votes[order], query_times[order], target_times[order]


def _find_time_aligned_copies(
    queries: _PeakIndex, targets: _PeakIndex, votes: np.ndarray, query_times: np.ndarray, target_times: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of recordings whose peaks match throughout their overlap at one offset."""
    selected = np.unique(votes, return_index=True)[1]
    selected = selected[query_times[selected].argsort()]  # time order speeds up the searches
    for start in range(0, len(selected), _BATCH_SIZE):
        times, other_times = (side[selected[start : start + _BATCH_SIZE]] for side in (query_times, target_times))
        fractions = queries.compute_peak_match_fractions(other_times - times, targets, other_times >> 32)
        is_copy = fractions >= _MIN_MATCH_FRACTION
        yield from zip((times[is_copy] >> 32).tolist(), (other_times[is_copy] >> 32).tolist(), strict=True)


def _count_shared_peaks(
    queries: _PeakIndex, votes: np.ndarray, query_times: np.ndarray, target_times: np.ndarray
) -> Counter[tuple[int, int]]:
    """For each pair of recordings, the number of the query's peaks in the passages that they share."""
    starts = np.flatnonzero(np.r_[True, (np.diff(votes) != 0) | (np.diff(query_times) > _MAX_PASSAGE_GAP)])
    ends = np.r_[starts[1:], len(votes)]
    starts, ends = starts[ends - starts >= _MIN_PASSAGE_HASHES], ends[ends - starts >= _MIN_PASSAGE_HASHES]
    first_peaks, last_peaks = (queries.times.searchsorted(query_times[indices]) for indices in (starts, ends - 1))
    passages = np.column_stack([query_times[starts] >> 32, target_times[starts] >> 32, first_peaks, last_peaks])
    counts: Counter[tuple[int, int]] = Counter()
    counted_until: dict[tuple[int, int], int] = {}  # passages may overlap
    for query, target, first, last in sorted(passages.tolist()):
        start, end = max(first, counted_until.get((query, target), 0)), last + _GAP_COUNT + 1
        if end > start:
            counts[query, target] += end - start
            counted_until[query, target] = end
    return counts


def _build_peak_index[K](fingerprints: Mapping[K, np.ndarray]) -> tuple[_PeakIndex, list[K]]:
    """Return the index, and the key of each of its recordings. The passage that a loop repeats is a further one."""
    keys, values = list(fingerprints), list(fingerprints.values())
    index = _PeakIndex(values)
    periods = index.find_loop_periods()
    passages = [values[i][values[i] < values[i][0] + period] for i, period in periods.items()]
    return _PeakIndex(values + passages) if passages else index, keys + [keys[i] for i in periods]


def find_duplicate_audio[K](queries: Mapping[K, np.ndarray], targets: Mapping[K, np.ndarray]) -> list[tuple[K, K]]:
    """Return each pair (key in `queries`, key in `targets`) of fingerprints of the same audio.

    Pass the same mapping twice to search within one set. Equal keys are never paired.
    """
    if not queries or not targets:
        return []
    indices_by_bytes = defaultdict(list)
    for index, fingerprint in enumerate(targets.values()):
        if len(fingerprint) > _GAP_COUNT:
            indices_by_bytes[fingerprint.tobytes()].append(index)
    pairs = {(i, j) for i, query in enumerate(queries.values()) for j in indices_by_bytes.get(query.tobytes(), ())}
    left, names = _build_peak_index(queries)
    right, other_names = (left, names) if targets is queries else _build_peak_index(targets)
    matches = _find_equal_peak_hashes(left, right)
    pairs.update(_find_time_aligned_copies(left, right, *matches))
    left_lengths, right_lengths = (np.bincount(side.hashes[1] >> 32) for side in (left, right))  # without repetitions
    for (i, j), shared_count in _count_shared_peaks(left, *matches).items():
        peak_count = min(left_lengths[i], right_lengths[j])
        if shared_count >= np.clip(_MIN_SHARED_FRACTION * peak_count, *_SHARED_PEAK_BOUNDS):
            pairs.add((i, j))
    return list(dict.fromkeys((names[i], other_names[j]) for i, j in sorted(pairs) if names[i] != other_names[j]))
