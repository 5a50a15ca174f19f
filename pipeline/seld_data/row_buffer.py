"""A sliding buffer over a sequence of rows of any length."""

import numpy as np


class RowBuffer:
    """Rows are appended at the end and discarded at the start. Indices and `len` count from the first row appended."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []  # concatenated on the next read, so that small appends are cheap
        self._first_index = self._row_count = 0

    def __len__(self) -> int:
        return self._row_count

    def append_rows(self, rows: np.ndarray) -> None:
        self._parts.append(rows)
        self._row_count += len(rows)

    def discard_rows_before(self, index: int) -> None:
        """Release the rows before `index`, which must not be read afterwards."""
        index = min(index, self._row_count)
        if index > self._first_index:
            self._parts, self._first_index = [self._concatenate_pending_rows()[index - self._first_index :]], index

    def __getitem__(self, indices: slice) -> np.ndarray:
        start, stop, _ = indices.indices(self._row_count)
        assert start >= self._first_index
        return self._concatenate_pending_rows()[start - self._first_index : stop - self._first_index]

    def _concatenate_pending_rows(self) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]
