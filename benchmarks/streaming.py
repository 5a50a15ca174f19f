"""Compares streamed with offline predictions on a directory of labelled recordings. See docs/benchmarks.md.

python benchmarks/streaming.py RUN AUDIO_DIRECTORY LABEL_DIRECTORY [--pattern 'fold4*'] [--latency SECONDS]
"""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import soundfile
from scipy.optimize import linear_sum_assignment

import seldkit
from seld_data.events.tracking import Tracker
from seld_data.geometry import compute_angle


def stream_recording(stream: seldkit.StreamingPredictor, samples: np.ndarray, max_chunk: int) -> seldkit.Events:
    sizes = np.random.default_rng(0).integers(1, max_chunk, 2 * len(samples) // max_chunk + 100)
    tables = [stream.process_chunk(chunk).table for chunk in np.split(samples, sizes.cumsum())]
    return seldkit.Events(np.concatenate([*tables, stream.flush_buffer().table]))


def match_rows(first: seldkit.Events, second: seldkit.Events, max_degrees: float) -> list[tuple[int, int]]:
    """Pair rows of the same frame and class, one to one, whose directions are within `max_degrees`."""
    groups: dict[tuple[int, int], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, events in enumerate((first, second)):
        for row, key in enumerate(zip(events.frame.tolist(), events.label.tolist(), strict=True)):
            groups[key][side].append(row)
    pairs, first_vectors, second_vectors = [], first.vectors, second.vectors
    for first_rows, second_rows in groups.values():
        angles = compute_angle(first_vectors[first_rows, None], second_vectors[second_rows])
        matches = zip(*linear_sum_assignment(angles), strict=True)
        pairs += [(first_rows[i], second_rows[j]) for i, j in matches if angles[i, j] <= max_degrees]
    return pairs


def count_identities(reference: seldkit.Events, prediction: seldkit.Prediction) -> Counter[str]:
    """A labelled event is a run of consecutive frames of one source. It is found if any row is within 20 degrees."""
    tracker = Tracker(prediction.classes)
    tracker.update_tracks(prediction.events, prediction.confidence, prediction.events.end)
    start_frames, event_keys = {}, []
    for frame, label, source in reference.table[:, :3].tolist():
        start_frames[frame, label, source] = start_frames.get((frame - 1, label, source), frame)
        event_keys.append((start_frames[frame, label, source], label, source))
    ids_by_event = defaultdict(set)
    for reference_row, row in match_rows(reference, prediction.events, 20):
        ids_by_event[event_keys[reference_row]].add(tracker.row_ids[row])
    event_counts = Counter(event_id for ids in ids_by_event.values() for event_id in ids)
    return Counter(
        found_events=len(ids_by_event),
        found_events_with_one_id=sum(len(ids) == 1 for ids in ids_by_event.values()),
        matched_ids=len(event_counts),
        matched_ids_with_several_events=sum(count > 1 for count in event_counts.values()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "audio", "labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--pattern", default="fold4*")
    parser.add_argument("--latency", type=float, help="Also stream at this latency.")
    arguments = parser.parse_args()
    model = seldkit.load_model(arguments.run)
    predictor, totals = seldkit.Predictor(model, device="cpu"), Counter[str]()
    latencies = {"default": None} | ({"low_latency": arguments.latency} if arguments.latency else {})
    with tempfile.TemporaryDirectory() as temporary:
        directories = {name: Path(temporary, name) for name in ("reference", "offline", *latencies)}
        for directory in directories.values():
            directory.mkdir()
        for path in sorted(arguments.audio.rglob(f"{arguments.pattern}.wav")):
            samples, sample_rate = soundfile.read(path, dtype="float32")
            reference = seldkit.read_labels(next(arguments.labels.rglob(f"{path.stem}.csv")))
            prediction = predictor(path)
            results = {"offline": prediction.events}
            for name, latency in latencies.items():
                stream = seldkit.StreamingPredictor(model, sample_rate, latency=latency, device="cpu")
                start_time = time.process_time()
                results[name] = stream_recording(stream, samples, max_chunk=sample_rate // 5)
                totals[f"{name}_cpu_ms"] += round(1000 * (time.process_time() - start_time))
            for name, events in results.items():
                seldkit.write_events(directories[name] / f"{path.stem}.csv", events)
            seldkit.write_events(directories["reference"] / f"{path.stem}.csv", reference, "labels-2022")
            totals.update(
                count_identities(reference, prediction),
                audio_ms=1000 * len(samples) // sample_rate,
                offline_rows=len(results["offline"]),
                streamed_rows=len(results["default"]),
                rows_within_one_degree=len(match_rows(results["offline"], results["default"], 1)),
            )
        for name in results:
            scores = seldkit.score(ref=directories["reference"], pred=directories[name])
            print(f"{name}_F", round(scores["whole"]["macro"]["F"], 4))
    for name, total in totals.items():
        print(name, total)


if __name__ == "__main__":
    main()
