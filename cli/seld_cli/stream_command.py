"""The `seld stream` command."""

import json
import logging
import sys
from time import monotonic
from typing import Any

import click

import seldkit
from seld_cli import options

log = logging.getLogger("seldkit")
_FIRST_WARNING_LAG_SECONDS = 2.0


class _LagMonitor:
    """Warns when processing has fallen behind real time, and again each time that the lag doubles."""

    def __init__(self) -> None:
        self._lag_seconds, self._warning_seconds = 0.0, _FIRST_WARNING_LAG_SECONDS

    def record_chunk_timing(self, audio_seconds: float, processing_seconds: float) -> None:
        self._lag_seconds = max(0.0, self._lag_seconds + processing_seconds - audio_seconds)
        if self._lag_seconds > self._warning_seconds:
            self._warning_seconds = 2 * self._lag_seconds
            log.warning(
                f"Processing is {self._lag_seconds:.1f} s behind real time. Raise --latency, use a faster model, or "
                "read the output sooner."
            )
        elif not self._lag_seconds:
            self._warning_seconds = _FIRST_WARNING_LAG_SECONDS


def _print_track_updates(predictor: "seldkit.StreamingPredictor") -> None:
    for update in predictor.track_updates:
        click.echo(json.dumps(update.to_dict()))


@click.command()
@click.option("--run", "runs", metavar="RUN", help="A run, a saved model, or hf://owner/name.  [default: the last run]")
@click.option(
    "--latency",
    type=float,
    metavar="SECONDS",
    help="Report each frame within this time, at some cost in accuracy.  [default: the result of seld predict]",
)
@options.combine_options(options.device, options.tagger_weights, options.trust_code)
@options.make_settings_option("threshold=0.4, smoothing=SECONDS. For the input: audio.order=fuma, audio.channels=1,2.")
def stream(runs: str | None, settings: dict[str, str], **arguments: Any) -> None:
    """Read a WAV stream from standard input, and print a line of JSON when an event starts, moves or ends.

    For example: arecord -c 4 -r 48000 -f S16_LE | seld stream --latency 0.5
    """
    from seld_pipeline.audio.files import get_track_name_order, resolve_channel_order
    from seld_pipeline.audio.wav_stream import WavStream
    from seld_trainer.runs.lookup import find_default_run

    if sys.stdin.isatty():
        raise click.UsageError("Pipe a WAV stream to standard input, as in: seld stream --run RUN < audio.wav")
    wav = WavStream(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
    if header_order := get_track_name_order("the stream", wav.track_names, settings.get("audio.channels", "")):
        stated_order = settings.get("audio.order", "").lower()
        settings["audio.order"] = resolve_channel_order("the stream", header_order, stated_order)

    from seld_trainer.process import handle_stop_signals

    predictor = seldkit.StreamingPredictor(runs or find_default_run(), wav.sample_rate, settings=settings, **arguments)
    log.info(f"Streaming at {wav.sample_rate} Hz, with a latency of {predictor.latency_seconds:.2f} s.")
    monitor = _LagMonitor()
    with handle_stop_signals() as stop:
        try:
            for chunk in wav.iter_chunks(stop):
                start_time = monotonic()
                predictor.process_chunk(chunk)
                _print_track_updates(predictor)
                monitor.record_chunk_timing(len(chunk) / wav.sample_rate, monotonic() - start_time)
        finally:  # also after an error, every event that has started must end
            predictor.flush_buffer()
            _print_track_updates(predictor)
    if stop.is_set():
        raise SystemExit(130)


COMMANDS = [stream]
