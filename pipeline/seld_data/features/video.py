"""The built-in video features. docs/features.md defines them, and `seld_pipeline.visual` computes them."""

from pathlib import Path
from typing import ClassVar

from seld_data.errors import SeldError
from seld_data.features.base import Feature, Shares
from seld_data.features.boxes import BOXES, POINTS, compute_box_gaussians, compute_centers_and_sizes
from seld_data.features.moves import Moves, Tensor
from seld_data.geometry import get_symmetries
from seld_data.settings import Settings
from seld_data.storage.downloads import download_file
from seld_data.units import FRAME_HEIGHT, FRAME_WIDTH

DETECTION_SIZE = 416  # pixels across the detector's input, unless `yolox.size` raises it
_DETECTOR_URL = (
    "https://download.openmmlab.com/mmdetection/v2.0/yolox/yolox_tiny_8x8_300e_coco/"
    "yolox_tiny_8x8_300e_coco_20211124_171234-b4047906.pth"
)
_DETECTOR_SHA256 = "b40479060a02f93ea12f872ec984f583f1c2a5e899f3e5c876b78b78d0391a0a"
_RESNET_REPOSITORY = "timm/resnet18.tv_in1k"  # torchvision's ImageNet weights
_IMAGENET_CLASSES = 1000


class Boxes(Feature):
    """The detected people, each as (left, top, right, bottom, score). A missing one is all zeros."""

    source, dtype = "video", "float32"
    formats = ("foa", "mic")  # the video of a stereo corpus is not a panorama
    extractor = "seld_pipeline.visual.extractors:PersonDetections"
    shape: tuple[int, ...] = (BOXES, 5)
    defaults: ClassVar[Settings] = {"config": "", "size": DETECTION_SIZE, "wrap": False}
    choices: ClassVar[Settings] = {"size": range(DETECTION_SIZE, 2049, 32)}
    later_settings = ("size", "wrap")
    companions = ("yolox", "boxes")
    settings_from, made_from, weights_option = "yolox", "boxes", "detector_weights"
    can_blend = False  # the mean of two boxes locates neither person

    def find_weights(self, given: Path | None) -> list[Path]:
        advice = "Without a network, pass that file, or any mmdet YOLOX checkpoint, as `detector_weights='FILE'`."
        checkpoint = given or download_file(_DETECTOR_URL, _DETECTOR_SHA256, advice)
        return [checkpoint, *map(Path, self.list_code_files())]

    def list_code_files(self) -> list[str]:
        return [self.settings["config"]] if self.settings["config"] else []

    def swapped(self, rows: Tensor, moves: Moves) -> Tensor:
        steps = moves.gather_symmetry_values("steps", lambda symmetry: (symmetry.mirror, symmetry.turns, symmetry.flip))
        mirror, turns, flip = steps[:, None, None].unbind(-1)
        centers, half_sizes = (rows[..., :2] + rows[..., 2:4]) / 2, (rows[..., 2:4] - rows[..., :2]) / 2
        column, row = centers.unbind(-1)
        centers[..., 0] = (column.lerp(FRAME_WIDTH - column, mirror) - turns * FRAME_WIDTH / 4) % FRAME_WIDTH
        centers[..., 1] = row.lerp(FRAME_HEIGHT - row, flip)
        moved = rows.clone()
        moved[..., :2], moved[..., 2:4] = centers - half_sizes, centers + half_sizes
        return moved * (rows[..., 4:] > 0)

    def mix(self, rows: Tensor, others: Tensor, shares: Shares) -> None:
        """Keep the best-scoring people of both scenes."""
        both = rows.repeat(1, 1, 2, 1)
        both[:, :, BOXES:] = others
        rows.copy_(both.take_along_dim(both[..., 4:].topk(BOXES, 2).indices, 2))

    def inputs(self, rows: Tensor) -> dict[str, Tensor]:
        """The boxes, and their Gaussian vectors as (clip, frame, 2, 6, 37)."""
        points = rows.new_ones(POINTS).cumsum(0) - 1
        vectors = rows.new_empty(*rows.shape[:2], 2, BOXES, POINTS)
        for axis in (0, 1):
            vectors[:, :, axis] = compute_box_gaussians(*compute_centers_and_sizes(rows, axis), points)
        return {"boxes": rows, "yolox": vectors}


class Yolox(Boxes):
    """The boxes as Gaussian vectors. Training makes them from the boxes, after augmentation has moved those."""

    dtype = "float16"
    shape = (2, BOXES, POINTS)


class ResNet(Feature):
    """ImageNet outputs for the panorama or, with 16 views, for the panorama under every FOA symmetry."""

    source, weights_option = "video", "resnet_weights"
    formats = ("foa", "mic")  # the video of a stereo corpus is not a panorama
    extractor = "seld_pipeline.visual.extractors:ResNet"
    defaults: ClassVar[Settings] = {"views": 1}
    choices: ClassVar[Settings] = {"views": (1, 16)}

    @property
    def shape(self) -> tuple[int, ...]:
        views = self.settings["views"]
        return (_IMAGENET_CLASSES,) if views == 1 else (views, _IMAGENET_CLASSES)

    def find_weights(self, given: Path | None) -> list[Path]:
        if given:
            return [given]
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(_RESNET_REPOSITORY, "model.safetensors")
            path = cached if isinstance(cached, str) else hf_hub_download(_RESNET_REPOSITORY, "model.safetensors")
            return [Path(path)]
        except Exception as error:  # the exception types depend on the hub's HTTP library
            raise SeldError(
                f"Cannot download ResNet-18's weights ({type(error).__name__}). Download model.safetensors from "
                f"huggingface.co/{_RESNET_REPOSITORY}, and pass it as `resnet_weights='FILE'`."
            ) from None

    def settings_for_swaps(self) -> Settings:
        return {"views": 16}

    def swapped(self, rows: Tensor, moves: Moves) -> Tensor:
        """Select each clip's view, which removes the view axis."""
        views = moves.gather_symmetry_values("view", get_symmetries("foa").index).long()
        return rows.take_along_dim(views[:, None, None, None], 2).squeeze(2)

    def mix(self, rows: Tensor, others: Tensor, shares: Shares) -> None:
        rows.lerp_(others, 0.5)

    def inputs(self, rows: Tensor) -> dict[str, Tensor]:
        """(clip, frame, 1000). Of several views, the first is the original panorama."""
        return {self.name: rows.flatten(2)[..., :_IMAGENET_CLASSES]}
