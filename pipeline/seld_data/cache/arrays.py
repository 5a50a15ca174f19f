"""Reading one array, stored as Zarr 3 or HDF5. Both hold raw rows, so both are read by offset.

zarr-python is not used, because it is slower on short reads and returns the fill value for a missing chunk.
"""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

SUFFIXES = {"zarr": ".zarr", "hdf5": ".h5"}
CHUNK_BYTES = 8 << 20
DATASET = "data"
_CHECKSUM_BLOCK_BYTES = 1 << 20  # hashed while it is still in the CPU cache
ZARR_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}]
_UNSUPPORTED_LAYOUT = "{} has been saved again with compression or other chunks, which seldkit does not read"


class CorruptArrayError(Exception):
    """An array is present but incomplete or altered."""


@dataclass(frozen=True)
class ArrayLayout:
    """The location of an array's rows: `chunk_rows` in each file, after `offset` bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    files: tuple[str, ...]
    chunk_rows: int
    offset: int
    checksum: str

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty((stop - start, *self.shape[1:]), self.dtype)
        self.read_into(out, start)
        return out

    def read_into(self, out: np.ndarray, start: int) -> None:
        while len(out):
            chunk, row = divmod(start, self.chunk_rows)
            part, out = np.split(out, [self.chunk_rows - row]) if len(out) > self.chunk_rows - row else (out, out[:0])
            try:
                with open(self.files[chunk], "rb") as file:
                    file.seek(self.offset + row * self.row_bytes)
                    if file.readinto(part.data) != part.nbytes:
                        raise CorruptArrayError(f"{self.files[chunk]} is truncated")
            except FileNotFoundError:
                raise CorruptArrayError(f"{self.files[chunk]} is missing") from None
            start += len(part)

    def iter_chunks(self, max_bytes: int = CHUNK_BYTES) -> Iterator[np.ndarray]:
        rows = max(1, max_bytes // self.row_bytes)
        for start in range(0, self.shape[0], rows):
            yield self.read(start, min(start + rows, self.shape[0]))

    def verify_checksum(self) -> None:
        checksum = xxhash.xxh3_64()
        for chunk in self.iter_chunks(_CHECKSUM_BLOCK_BYTES):
            checksum.update(chunk.data)
        if checksum.hexdigest() != self.checksum:
            raise CorruptArrayError("its checksum does not match")


def format_zarr_chunk_name(index: int, dimensions: int) -> str:
    return f"c.{index}" + ".0" * (dimensions - 1)


def open_array(path: str) -> ArrayLayout:
    """Checks that every chunk is present and of full size. Raises FileNotFoundError if there is no array at all."""
    try:
        layout = _read_hdf5_layout(path) if path.endswith(".h5") else _read_zarr_layout(path)
        for file in layout.files:
            if os.stat(file).st_size < layout.offset + layout.chunk_rows * layout.row_bytes:
                raise CorruptArrayError(f"{file} is truncated")
    except FileNotFoundError as error:
        if os.path.exists(path):
            raise CorruptArrayError(f"{error.filename} is missing") from None
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptArrayError(f"the metadata of {path} is unreadable") from error
    return layout


def is_array_complete(path: str) -> bool:
    try:
        open_array(path)
    except (FileNotFoundError, CorruptArrayError):
        return False
    return True


def _read_zarr_layout(path: str) -> ArrayLayout:
    with open(f"{path}/zarr.json", "rb", buffering=0) as file:
        metadata = json.loads(file.read().decode())
    shape, (rows, *row_shape) = tuple(metadata["shape"]), metadata["chunk_grid"]["configuration"]["chunk_shape"]
    if metadata["codecs"] != ZARR_CODECS or tuple(row_shape) != shape[1:]:
        raise CorruptArrayError(_UNSUPPORTED_LAYOUT.format(path))
    files = tuple(f"{path}/{format_zarr_chunk_name(index, len(shape))}" for index in range(-(-shape[0] // rows)))
    return ArrayLayout(shape, np.dtype(metadata["data_type"]), files, rows, 0, metadata["attributes"]["xxh3_64"])


def _read_hdf5_layout(path: str) -> ArrayLayout:
    import h5py

    os.stat(path)
    try:
        with h5py.File(path, locking=False) as file:  # the file never changes, and some file systems cannot lock
            data = file[DATASET]
            shape = data.shape
            if data.chunks or (data.size and data.id.get_offset() is None):
                raise CorruptArrayError(_UNSUPPORTED_LAYOUT.format(path))
            return ArrayLayout(shape, data.dtype, (path,), shape[0], data.id.get_offset() or 0, data.attrs["xxh3_64"])
    except PermissionError:
        raise
    except (OSError, RuntimeError):
        raise CorruptArrayError(f"{path} is truncated or corrupt") from None
