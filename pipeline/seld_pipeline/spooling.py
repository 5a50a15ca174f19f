"""Computing one recording's features without a cache. The rows equal those that a cache would store."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing

import numpy as np

from seld_data.errors import SeldError
from seld_data.row_buffer import RowBuffer
from seld_pipeline.extractor import Extractor

MAX_MEMORY_BYTES = 16 << 20  # per feature; further rows spill to an anonymous temporary file


class RowSpool:
    """The rows of one feature. They are appended in order, and read by slicing once the recording has ended."""

    def __init__(self, extractor: Extractor, max_size: int, directory: str | None = None) -> None:
        self._extractor, self._row_count = extractor, 0
        self._file = tempfile.SpooledTemporaryFile(max_size, dir=directory)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append_rows(self, rows: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(rows, self._extractor.variant.dtype).reshape(-1).data)
        self._row_count += len(rows)

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, indices: slice) -> np.ndarray:
        start, stop, _ = indices.indices(self._row_count)
        variant = self._extractor.variant
        rows = np.empty((max(0, stop - start), *variant.shape), variant.dtype)
        self._file.seek(start * math.prod(variant.shape) * rows.itemsize)
        self._file.readinto(rows.data)
        return self._extractor.postprocess_rows(rows)


class RowStream:
    """The rows of a feature without postprocessing, computed on demand. A slice discards the rows before it."""

    def __init__(self, blocks: Iterator[np.ndarray], row_count: int) -> None:
        self._blocks, self._row_count, self._buffer = blocks, row_count, RowBuffer()

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, indices: slice) -> np.ndarray:
        start, stop, _ = indices.indices(self._row_count)
        self._buffer.discard_rows_before(start)
        while len(self._buffer) < stop:
            self._buffer.append_rows(next(self._blocks))
        return self._buffer[start:stop]


def spool_feature_rows(
    blocks: Iterable[Sequence[np.ndarray]], extractors: Sequence[Extractor], stack: ExitStack, in_memory: bool = False
) -> dict[str, RowSpool]:
    """Consume `blocks`, each of which has the next rows of every extractor. Returns the spools by variant key.

    `stack` closes the spools. With `in_memory`, they never spill to disk.
    """
    max_size = 0 if in_memory else MAX_MEMORY_BYTES
    spools = [stack.enter_context(closing(RowSpool(extractor, max_size))) for extractor in extractors]
    for block in blocks:
        for spool, rows in zip(spools, block, strict=True):
            try:
                spool.append_rows(rows)
            except OSError as error:
                raise SeldError(
                    f"Cannot write features to {tempfile.gettempdir()}: {error.strerror}. Free some space there, or "
                    "set TMPDIR to another directory."
                ) from None
    return {extractor.variant.key: spool for extractor, spool in zip(extractors, spools, strict=True)}
