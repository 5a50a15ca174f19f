"""Runs a custom mmdet config and checkpoint, with the `mmdet` extra."""

import importlib.machinery
import sys
import types
from typing import Any

import torch
from torch import Tensor
from torchvision import ops

from seld_data.errors import SeldError


class _OperatorStub(types.ModuleType):
    """Replaces mmcv's compiled operators, which no longer build. Detectors such as YOLOX need only NMS."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        return ops.nms(boxes, scores, iou_threshold)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_unsupported(*_: object, **__: object) -> None:
            raise SeldError(f"This detector needs mmcv's compiled operator {name}. Choose one that needs only NMS.")

        return raise_unsupported


def build_model(config_path: str) -> tuple[Any, Any]:
    """The untrained model that a config describes, and the config."""
    operators = _OperatorStub("mmcv._ext")
    operators.__spec__ = importlib.machinery.ModuleSpec("mmcv._ext", None)
    sys.modules.setdefault("mmcv._ext", operators)
    try:
        from mmdet.registry import MODELS
        from mmengine.config import Config
        from mmengine.registry import init_default_scope
    except ImportError as error:
        raise SeldError(f'An mmdet config needs the mmdet extra ({error}). Run: pip install ".[mmdet]"') from None
    init_default_scope("mmdet")
    config = Config.fromfile(config_path)
    return MODELS.build(config.model).eval(), config


class MmdetDetector:
    def __init__(self, config_path: str, state: dict[str, Tensor], device: torch.device) -> None:
        self.model, config = build_model(config_path)
        from mmcv.transforms import Compose

        self.model.load_state_dict({key: value for key, value in state.items() if not key.startswith("ema_")})
        self.model.to(device)
        steps = [step for step in config.test_dataloader.dataset.pipeline[1:] if step["type"] != "LoadAnnotations"]
        self.preprocess = Compose([{"type": "mmdet.LoadImageFromNDArray"}, *steps])

    def __call__(self, images: Tensor, min_score: float) -> list[Tensor]:
        """As Yolox.__call__. Class 0 is taken to be the person, as in COCO."""
        detections = []
        for image in images.flip(1).permute(0, 2, 3, 1).contiguous().cpu().numpy():
            sample = self.preprocess({"img": image, "img_id": 0})
            instances = self.model.test_step({key: [value] for key, value in sample.items()})[0].pred_instances
            is_person = (instances.labels == 0) & (instances.scores > min_score)
            rows = torch.cat([instances.bboxes, instances.scores[:, None]], 1)[is_person]
            detections.append(rows[rows[:, 4].argsort(descending=True)])
        return detections
