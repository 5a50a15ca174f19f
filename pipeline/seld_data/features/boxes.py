"""Person boxes as Gaussian vectors. A box is (left, top, right, bottom, score) in pixels of the 360x180 frame.

The functions use only operators, so they take NumPy arrays and torch tensors alike.
"""

import math
from typing import Any

from seld_data.units import FRAME_HEIGHT, FRAME_WIDTH

BOXES = 6
POINTS = 37


def compute_centers_and_sizes(boxes: Any, axis: int) -> tuple[Any, Any]:
    """The centre and size of (..., 5) boxes along the width (axis 0) or height (axis 1), as frame fractions."""
    extent = (FRAME_WIDTH, FRAME_HEIGHT)[axis]
    low, high = boxes[..., axis], boxes[..., axis + 2]
    return (low + high) / (2 * extent), (high - low) / extent


def compute_box_gaussians(centers: Any, sizes: Any, points: Any) -> Any:
    """(..., POINTS): a Gaussian for each box, at `points` = arange(POINTS). A missing box has size 0 and gives 0."""
    spread = (POINTS - 1) / 2 * sizes[..., None]
    return (spread > 0) * math.e ** -((points - (POINTS - 1) * centers[..., None]) ** 2 / (spread**2 + 1e-12))
