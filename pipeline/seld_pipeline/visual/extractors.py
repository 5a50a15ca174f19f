"""The visual extractors. Each model is loaded once per worker, and runs on batches of frames."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models import resnet18

from seld_data.errors import SeldError
from seld_data.features.boxes import BOXES
from seld_data.features.video import DETECTION_SIZE
from seld_data.geometry import Symmetry, get_symmetries
from seld_data.storage.weights import read_tensors
from seld_data.units import FRAME_HEIGHT, FRAME_WIDTH
from seld_pipeline.custom_features import cast_finite_rows, run_custom_compute
from seld_pipeline.extractor import Extractor
from seld_pipeline.visual.mmdet_detector import MmdetDetector
from seld_pipeline.visual.seam import detect_across_seam, get_seam_margin
from seld_pipeline.visual.video import iter_frames
from seld_pipeline.visual.winograd import WinogradConv, should_use_winograd
from seld_pipeline.visual.yolox import Yolox

Detector = Callable[[Tensor, float], list[Tensor]]
_MIN_SCORE = 0.1
_IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and deviation of R, G and B
_BATCH_SIZES = {"cpu": 8, "cuda": 64}


class FrameBatch:
    """A batch of RGB images, as (image, 3, height, width). `boxes` caches detections for a second feature."""

    def __init__(self, images: Sequence[np.ndarray], device: torch.device) -> None:
        self.arrays = images  # each (height, width, 3)
        self.images = torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2)
        self.boxes: Tensor | None = None


# `digest` only invalidates a loader's cache when the weights file changes.
@cache
def load_detector(
    weights_path: str, config: str, digest: str, device: torch.device, size: int = DETECTION_SIZE
) -> Detector:
    state = read_tensors(weights_path, torch)
    try:
        detector: Detector = MmdetDetector(config, state, device) if config else Yolox(state, device, size)
        detector(torch.zeros(1, 3, FRAME_HEIGHT, FRAME_WIDTH, dtype=torch.uint8, device=device), 1.0)
    except (KeyError, RuntimeError) as error:
        if "out of memory" in str(error):
            raise
        expected = f"a checkpoint for {config}" if config else "a YOLOX checkpoint in mmdet's format"
        raise SeldError(f"{weights_path} is not {expected} (missing or mismatched: {str(error)[:120]}).") from None
    return detector


@cache
def load_resnet(weights_path: str, digest: str, device: torch.device) -> nn.Module:
    with torch.device("meta"):  # skip random initialization
        model = resnet18().eval()
    try:
        model.load_state_dict(read_tensors(weights_path, torch), assign=True)
    except RuntimeError:
        raise SeldError(f"{weights_path} does not hold ResNet-18 weights under torchvision's names.") from None
    for module in list(model.float().modules()):
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
    model.to(device, memory_format=torch.channels_last)
    for name, conv in list(model.named_modules()):
        if isinstance(conv, nn.Conv2d) and conv.stride == (1, 1) and should_use_winograd(conv.weight):
            assert conv.bias is not None
            model.set_submodule(name, WinogradConv(conv.weight, conv.bias))
    return model


class PersonDetections(Extractor):
    """Both `boxes` and `yolox`, from one run of the detector."""

    @property
    def width(self) -> int:
        """The image width in pixels for the detector. By default, as in the paper, the detector upscales the images."""
        is_paper_default = self.settings["size"] == DETECTION_SIZE and not self.settings["wrap"]
        return FRAME_WIDTH if is_paper_default else self.settings["size"]

    def __call__(self, block: FrameBatch) -> Tensor:
        device = block.images.device
        if block.boxes is None:
            config = self.settings["config"] and os.path.join(self.variant.import_path, self.settings["config"])
            margin = get_seam_margin(self.width) if self.settings["wrap"] else 0
            size = self.settings["size"] + 2 * margin
            detector = load_detector(self.weights, config, self.settings["weights"], device, size)
            if margin:
                detector = partial(detect_across_seam, detector)
            block.boxes = torch.zeros(len(block.images), BOXES, 5, device=device)
            for row, detections in zip(block.boxes, detector(block.images, _MIN_SCORE), strict=True):
                row[: len(detections)] = detections[:BOXES]
            block.boxes[..., :4] *= FRAME_WIDTH / self.width
        return self.feature.inputs(block.boxes[None])[self.name][0]


def transform_panorama(images: Tensor, symmetry: Symmetry) -> Tensor:
    flipped = images.flip([axis for axis, flip in ((3, symmetry.mirror), (2, symmetry.flip)) if flip])
    return flipped.roll(-symmetry.turns * images.shape[3] // 4, 3)


class ResNet(Extractor):
    def __call__(self, block: FrameBatch) -> Tensor:
        model = load_resnet(self.weights, self.settings["weights"], block.images.device)
        x = block.images / 255
        mean, std = x.new_tensor(_IMAGENET_STATISTICS)[..., None, None]
        x = (x - mean) / std
        views = get_symmetries("foa")[: self.settings["views"]]
        return torch.stack([model(transform_panorama(x, move)) for move in views], 1).squeeze(1)


class CustomVideoExtractor(Extractor):
    def __call__(self, block: FrameBatch) -> Tensor:
        rows = run_custom_compute(self.feature, np.stack(block.arrays), (len(block.arrays), *self.variant.shape))
        return torch.from_numpy(cast_finite_rows(self.name, rows, self.variant.dtype))


def _iter_distinct_frames(path: str, fps: float, widths: Sequence[int]) -> Iterator[tuple[list[np.ndarray], int]]:
    """Yield each frame at all `widths`, with its row count. Equal consecutive frames are merged."""
    previous: list[np.ndarray] = []
    row_count = 0
    for samples in zip(*(iter_frames(path, fps, width, width // 2) for width in widths), strict=True):
        images = [image for image, _ in samples]
        if previous and not all(map(np.array_equal, images, previous)):
            yield previous, row_count
            row_count = 0
        previous, row_count = images, row_count + samples[0][1]
    yield previous, row_count


@torch.inference_mode()
def iter_video_rows(path: str, extractors: Sequence[Extractor], device: torch.device) -> Iterator[list[np.ndarray]]:
    """For each batch of frames, every extractor's (row, *shape) rows."""
    extractor_widths = [
        extractor.width if isinstance(extractor, PersonDetections) else FRAME_WIDTH for extractor in extractors
    ]
    widths = sorted({*extractor_widths})
    frames_with_counts = _iter_distinct_frames(path, extractors[0].settings["fps"], widths)
    size = max(1, _BATCH_SIZES[device.type] * FRAME_WIDTH**2 // widths[-1] ** 2)
    while batch := list(itertools.islice(frames_with_counts, size)):
        images, counts = zip(*batch, strict=True)
        frames = {width: FrameBatch([sizes[index] for sizes in images], device) for index, width in enumerate(widths)}
        yield [
            e(frames[width]).cpu().numpy().repeat(counts, 0)
            for e, width in zip(extractors, extractor_widths, strict=True)
        ]
