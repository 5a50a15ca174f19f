"""Detection across the seam of a panorama, where its left and right edges meet behind the recorder."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import box_iou

_DUPLICATE_IOU = 0.65


def get_seam_margin(width: int) -> int:
    """The pixels that are repeated beyond each edge: about 45 degrees, and together a multiple of 32."""
    return 16 * math.ceil(width / 128)


def detect_across_seam(
    detector: Callable[[Tensor, float], list[Tensor]], images: Tensor, min_score: float
) -> list[Tensor]:
    """Run `detector` on (image, 3, height, width) panoramas with circular padding at both edges.

    Returns each image's boxes as (left, top, right, bottom, score), by descending score. Box centers lie within the
    image, so a box on the seam extends beyond one edge.
    """
    width, margin, results = images.shape[3], get_seam_margin(images.shape[3]), []
    for boxes in detector(torch.cat([images[..., -margin:], images, images[..., :margin]], 3), min_score):
        x_mask = boxes.new_tensor([1, 0, 1, 0, 0])
        centers = (boxes[:, 0] + boxes[:, 2]) / 2 - margin
        boxes = boxes - (margin + (centers / width).floor() * width)[:, None] * x_mask
        boxes = boxes[(centers - width / 2).abs() < (width + margin) / 2]  # boxes further out may be cropped
        ious = [box_iou(boxes[:, :4], (boxes + wrap * width * x_mask)[:, :4]) for wrap in (-1, 0, 1)]
        results.append(boxes[~(torch.stack(ious) > _DUPLICATE_IOU).any(0).triu(1).any(0)])
    return results
