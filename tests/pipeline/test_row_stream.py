import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seld_pipeline.spooling import RowStream


@given(st.integers(1, 40), st.integers(1, 30), st.integers(1, 50))
def test_forward_slices_equal_those_of_an_array(block_count, hop, width):
    rows = np.arange(100)
    stream = RowStream(iter(np.array_split(rows, block_count)), len(rows))
    for start in range(0, len(rows), hop):
        assert stream[start : start + width].tolist() == rows[start : start + width].tolist()
