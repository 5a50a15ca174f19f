"""Reads the chunks of WAV, W64 and CAF headers that libsndfile ignores, such as a recorder's track names."""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from seld_data.errors import SeldError

# By magic number: the offset of the first chunk, the struct of a chunk header, and the alignment of chunks.
_LAYOUTS = {b"RIFF": (12, "<4sI", 2), b"RF64": (12, "<4sI", 2), b"riff": (40, "<4s12xQ", 8), b"caff": (8, ">4sq", 1)}
_MAX_CHUNKS, _MAX_TEXT_BYTES, _MAX_TRACKS = 64, 1 << 16, 256
_B_FORMAT_GUID = bytes.fromhex("2107d3118644c8c1ca000000")  # without its first field, which is the sample type
_BEXT_TRACK = re.compile(rb"[a-z]TRK(\d{1,3})=([^\r\n\0]*)")
_IXML_TRACK = re.compile(rb"<TRACK>((?:(?!<TRACK>).)*?)</TRACK>", re.DOTALL)
_IXML_FIELD = re.compile(rb"<(NAME|INTERLEAVE_INDEX)>([^<]*)<")
_FUMA_TRACKS = ["W", "X", "Y", "Z"]
_TRACK_NAMES = {"acn": ["W", "Y", "Z", "X"], "fuma": _FUMA_TRACKS, "a-format": ["FLU", "FRD", "BLD", "BRU"]}
_CAPSULE_SPELLINGS = {"LFU": "FLU", "RFD": "FRD", "LBD": "BLD", "RBU": "BRU"}


class HeaderChunk(NamedTuple):
    name: bytes
    start: int  # the byte offset of its content
    size: int  # in bytes, as declared
    is_complete: bool  # false if the file ends before the declared size


def iter_header_chunks(file: BinaryIO) -> Iterator[HeaderChunk]:
    """Yield the chunks of a WAV, W64 or CAF file, up to the first invalid one. Other formats have none."""
    file_size, _ = file.seek(0, os.SEEK_END), file.seek(0)
    if (magic := file.read(4)) not in _LAYOUTS:
        return
    offset, layout, alignment = _LAYOUTS[magic]
    header_size = struct.calcsize(layout)
    for _ in range(_MAX_CHUNKS):
        if (start := offset + header_size) > file_size:
            return
        file.seek(offset)
        name, size = struct.unpack(layout, file.read(header_size))
        if magic == b"riff":
            size -= header_size
        if size < 0 or not re.fullmatch(rb"[\w ]{4}", name):
            return
        yield HeaderChunk(name, start, size, start + size <= file_size)
        offset = start + size + -size % alignment


def read_track_names(file: BinaryIO) -> list[str]:
    """The upper-case name of each channel, from iXML, bext or the B-format subtype of an .amb file, or []."""
    contents = {}
    for chunk in iter_header_chunks(file):
        if chunk.name in (b"fmt ", b"bext", b"iXML"):
            file.seek(chunk.start)
            contents[chunk.name] = file.read(min(chunk.size, _MAX_TEXT_BYTES))
    if contents.get(b"fmt ", b"")[28:40] == _B_FORMAT_GUID:
        return _FUMA_TRACKS
    tracks = [dict(_IXML_FIELD.findall(track)) for track in _IXML_TRACK.findall(contents.get(b"iXML", b""))]
    numbered = [(track.get(b"INTERLEAVE_INDEX", b""), track.get(b"NAME", b"")) for track in tracks[:_MAX_TRACKS]]
    # Track numbers in bext are the recorder's inputs, which may have gaps, so only their order is used.
    numbered = numbered or _BEXT_TRACK.findall(contents.get(b"bext", b""))
    names = (name for _, name in sorted(numbered, key=lambda track: (len(track[0]), track[0])))
    return [name.decode(errors="replace").strip().upper() for name in names]


def infer_ambisonic_order(source: str, names: Sequence[str], indices: Sequence[int] = range(4)) -> str:
    """The ambisonic order that the track `names` state for the channels at `indices`, or "" if they state none."""
    if max(indices) >= len(names):
        return ""
    selected = [_CAPSULE_SPELLINGS.get(names[index], names[index]) for index in indices]
    for order, expected in _TRACK_NAMES.items():
        if selected == expected:
            return order
    for expected in _TRACK_NAMES.values():
        if sorted(selected) == sorted(expected):
            channels = ",".join(str(indices[selected.index(name)] + 1) for name in expected)
            raise SeldError(
                f"The header of {source} names its tracks {', '.join(selected)}. Read them as {', '.join(expected)} "
                f'with `settings={{"audio.channels": "{channels}"}}`.'
            )
    return ""
