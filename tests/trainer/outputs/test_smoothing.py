import numpy as np
import pytest
from scipy import ndimage

from seld_trainer.outputs.smoothing import _apply_gaussian_filter


@pytest.mark.parametrize(("frame_count", "deviation"), [(1, 1), (2, 0.1), (7, 7), (20, 15), (300, 2.5)])
def test_the_gaussian_filter_equals_scipys(frame_count, deviation):
    values = np.random.default_rng(frame_count).normal(size=(frame_count, 3, 5)).astype(np.float32)
    expected = ndimage.gaussian_filter1d(values, deviation, axis=0, truncate=3)
    np.testing.assert_allclose(_apply_gaussian_filter(values, deviation), expected, atol=1e-6)
