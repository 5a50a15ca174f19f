import io
import itertools
import json
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from seld_cli import stream_command
from seld_cli.main import seld
from seld_data.errors import SeldError
from seld_pipeline.audio.wav_stream import WavStream
from seldkit import Predictor
from support import NAMES, SELD, find_file, make_noise


def encode_wav(samples, subtype="PCM_16", format="WAV", data_size=None):
    """`data_size` replaces the size in the header, as programs that write to a pipe do."""
    file = io.BytesIO()
    soundfile.write(file, samples, 24_000, subtype, format=format)
    content = file.getvalue()
    offset = content.index(b"data") + 4
    return content if data_size is None else content[:offset] + data_size.to_bytes(4, "little") + content[offset + 4 :]


class ShortReader(io.BytesIO):
    """Returns at most 1,001 bytes per read, as a pipe may."""

    def read(self, size):
        return super().read(min(size, 1_001))


def read_stream(content):
    return np.concatenate(list(WavStream(ShortReader(content)).iter_chunks(threading.Event())))


@pytest.mark.parametrize("data_size", [None, 0, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF])
@pytest.mark.parametrize(
    ("subtype", "format"),
    [("PCM_U8", "WAV"), ("PCM_16", "WAV"), ("PCM_24", "WAVEX"), ("PCM_32", "RF64"), ("FLOAT", "WAV")],
)
def test_wav_stream_equals_the_file(subtype, format, data_size, caplog):
    samples = make_noise(0.1)[:2_399, :3]
    expected = soundfile.read(io.BytesIO(encode_wav(samples, subtype, format)), dtype="float32")[0]
    np.testing.assert_array_equal(read_stream(encode_wav(samples, subtype, format, data_size)), expected)
    assert "truncated" not in caplog.text


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_wav_stream_reads_ffmpeg_output():
    command = ["ffmpeg", "-v", "error", "-i", "-", "-c:a", "pcm_f32le", "-f", "wav", "-"]
    content = subprocess.run(
        command, input=encode_wav(make_noise(0.3), "FLOAT"), capture_output=True, check=True
    ).stdout
    np.testing.assert_array_equal(read_stream(content), make_noise(0.3))


@pytest.mark.parametrize("data_size", [None, 0xFFFF_FFFF])
def test_truncated_stream_is_read_to_its_last_whole_sample(data_size, caplog):
    assert len(read_stream(encode_wav(make_noise(0.1), data_size=data_size)[:-803])) == 2_299
    assert "truncated" in caplog.text


def test_trailing_metadata_is_ignored_and_a_second_file_is_rejected():
    content = encode_wav(make_noise(0.1))
    assert len(read_stream(content + b"LIST\x10\0\0\0" + bytes(16))) == 2_400
    with pytest.raises(SeldError, match="continues past the length"):
        read_stream(content + content)


def test_invalid_headers_are_rejected():
    content = encode_wav(make_noise(0.1), "PCM_32")
    for invalid, message in (
        (b"", "ended before its WAV header"),
        (content[:30], "ended before its WAV header"),
        (b"fLaC" + content, "is not WAV"),
        (content[:12] + b"JUNK\xff\xff\xff\x7f", "no samples in its first"),
        (content[:22] + bytes(2) + content[24:], "header is invalid"),
        (content[:34] + b"\x18\0" + content[36:], "S24_LE"),
        (encode_wav(make_noise(0.1), "ULAW"), "compressed"),
    ):
        with pytest.raises(SeldError, match=message):
            read_stream(invalid)


def invoke_stream(run, content, *arguments):
    return CliRunner().invoke(seld, ["stream", "--run", str(run), *arguments], content, catch_exceptions=False)


def test_command_prints_the_offline_events(run, corpus):
    path = find_file(corpus, NAMES[6])
    lines = [json.loads(line) for line in invoke_stream(run, path.read_bytes()).stdout.splitlines()]
    ends = sorted((line for line in lines if line["type"] == "end"), key=lambda line: line["id"])
    spans = Predictor(run)(path).spans
    assert spans and [line["id"] for line in lines if line["type"] == "start"] == [span.id for span in spans]
    assert [(end["class"], end["start"], end["time"]) for end in ends] == [(s.label, s.start, s.end) for s in spans]


def test_command_warns_when_it_falls_behind(run, monkeypatch, caplog):
    content = encode_wav(make_noise(1) * [1, 0.5, 0.5, 0.5])
    for seconds_per_chunk, expected_count in ((0.1, 0), (2, 1)):
        clock = itertools.count(0, seconds_per_chunk)
        monkeypatch.setattr(stream_command, "monotonic", clock.__next__)
        invoke_stream(run, content)
        assert caplog.text.count("behind real time") == expected_count


@pytest.fixture
def process(run, corpus):
    """A running `seld stream` that has printed a line and whose input stays open."""
    command = [*SELD, "stream", "--run", str(run), "--latency", "0.5", "--set", "threshold=0"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
    ) as child:
        child.stdin.write(encode_wav(soundfile.read(find_file(corpus, NAMES[6]))[0], data_size=0xFFFF_FFFF))
        child.first_line = child.stdout.readline()
        yield child
        child.kill()


@pytest.mark.slow
def test_interrupt_ends_every_open_event(process):
    process.send_signal(signal.SIGINT)
    lines = [json.loads(line) for line in [process.first_line, *process.stdout.readall().splitlines()]]
    assert process.wait(60) == 130 and b"Traceback" not in process.stderr.readall()
    started, ended = ({line["id"] for line in lines if line["type"] == type} for type in ("start", "end"))
    assert started == ended != set()


@pytest.mark.slow
def test_broken_pipe_ends_the_command_silently(process):
    process.stdout.close()
    process.stdin.close()
    assert process.wait(60) == 1
    assert process.stderr.readall().decode().splitlines()[1:] == []
