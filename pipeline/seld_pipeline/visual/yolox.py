"""YOLOX inference in plain torch, for checkpoints with mmdet's parameter names.

The width, the depth and the use of depthwise convolutions are read from the checkpoint, so one implementation covers
every model size. Batch norm is folded into the convolutions at load.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.ops import nms

from seld_data.features.video import DETECTION_SIZE
from seld_pipeline.visual.winograd import WinogradConv, should_use_winograd

_PADDING_VALUE = 114
_NMS_IOU = 0.65
_BATCH_NORM_EPS = 1e-3
_PERSON = 0
_BRANCH_RADIUS = 2  # rows, through the two 3x3 convolutions of a branch of the head


class Yolox:
    def __init__(self, state: dict[str, Tensor], device: torch.device, size: int = DETECTION_SIZE) -> None:
        """`size` is the side of the square input in pixels, and a multiple of 32."""
        self.size = size
        self.layers: dict[str, tuple[Tensor, Tensor]] = {}
        for key, weight in state.items():
            if weight.ndim != 4 or key.startswith("ema_"):
                continue
            bias: Tensor
            name = key.removesuffix(".weight").removesuffix(".conv")
            if key.endswith(".conv.weight"):
                mean, variance, scale, shift = (
                    state[f"{name}.bn.{part}"].float() for part in ("running_mean", "running_var", "weight", "bias")
                )
                weight, bias = fuse_conv_bn_weights(weight.float(), None, mean, variance, _BATCH_NORM_EPS, scale, shift)
            else:
                bias = state[f"{name}.bias"]
            weight = weight.detach().to(device, torch.float32, memory_format=torch.channels_last)
            self.layers[name] = weight, bias.detach().to(device, torch.float32)
        self._winograd = {
            name: WinogradConv(*layer) for name, layer in self.layers.items() if should_use_winograd(layer[0])
        }
        self._padding_features = self._run_early_stages(
            torch.full((1, 3, self.size, self.size), _PADDING_VALUE, device=device).float()
        )

    def __call__(self, images: Tensor, min_score: float) -> list[Tensor]:
        """For each (3, height, width) RGB image, person boxes as (left, top, right, bottom, score), best first."""
        scale = self.size / images.shape[3]
        height = round(images.shape[2] * scale)
        planes = images.flip(1).flatten(0, 1)[:, None].float()  # with 3 channels, rounding depends on the thread count
        x = F.interpolate(planes, (height, self.size), mode="bilinear").round_().view(-1, 3, height, self.size)
        boxes, scores = self.predict_candidate_boxes(x, min_score)
        detections = [row[row[:, 4] > min_score] for row in torch.cat([boxes / scale, scores[..., None]], -1)]
        return [rows[nms(rows[:, :4], rows[:, 4], _NMS_IOU)] for rows in detections]

    def predict_candidate_boxes(self, x: Tensor, min_score: float = 0.0) -> tuple[Tensor, Tensor]:
        """A box and a score for each grid cell. The score is 0 unless a person is on top and can exceed `min_score`.

        `x` is `size` wide, and is implicitly padded at the bottom to a square. Cells in the padding are omitted.
        """
        boxes, scores = [], []
        for level, features in enumerate(self._run_neck(*self._run_backbone(x))):
            head = f"bbox_head.multi_level_{{}}.{level}".format
            image_rows = math.ceil(x.shape[2] / (8 << level))  # rows of cells
            regression = self._run_head_branch(head("reg_convs"), features[:, :, : image_rows + _BRANCH_RADIUS])
            regression = regression[:, :, :image_rows]
            objectness = self._apply_conv(head("conv_obj"), regression)[:, 0].sigmoid()
            has_object, person = objectness > min_score, torch.zeros_like(objectness)
            # A score is at most the objectness, so classes are computed only for the rows that contain objects.
            if rows := has_object.any((0, 2)).nonzero()[:, 0].tolist():
                band = slice(max(0, rows[0] - _BRANCH_RADIUS), rows[-1] + 1 + _BRANCH_RADIUS)
                class_features = self._run_head_branch(head("cls_convs"), features[:, :, band])
                classes = self._apply_conv(head("conv_cls"), class_features[:, :, : image_rows - band.start])
                person[:, band] = classes[:, _PERSON].sigmoid() * (classes[:, _PERSON] == classes.amax(1))
            scores.append((objectness * person * has_object).flatten(1))
            offsets = self._apply_conv(head("conv_reg"), regression).permute(0, 2, 3, 1)
            axes = (torch.arange(size, device=x.device) for size in (features.shape[3], image_rows))
            centers = offsets[..., :2] + torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)
            half_sizes = offsets[..., 2:].exp() / 2
            boxes.append(torch.cat([centers - half_sizes, centers + half_sizes], -1).flatten(1, 2) * (8 << level))
        return torch.cat(boxes, 1), torch.cat(scores, 1)

    def _apply_conv_silu(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        if f"{name}.depthwise_conv" in self.layers:
            x = self._apply_conv_silu(f"{name}.depthwise_conv", x, stride)
            return self._apply_conv_silu(f"{name}.pointwise_conv", x)
        return F.silu(self._apply_conv(name, x, stride), inplace=True)

    def _apply_conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        if stride == 1 and name in self._winograd:
            return self._winograd[name](x)
        weight, bias = self.layers[name]
        # Dilation has no effect on a 1x1 kernel, but makes single-threaded torch select a faster implementation.
        dilation = 2 if weight.shape[2] == 1 and x.is_cpu else 1
        return F.conv2d(x, weight, bias, stride, weight.shape[2] // 2, dilation, x.shape[1] // weight.shape[1])

    def _run_head_branch(self, name: str, x: Tensor) -> Tensor:
        return self._apply_conv_silu(f"{name}.1", self._apply_conv_silu(f"{name}.0", x))

    def _run_csp_layer(self, name: str, x: Tensor, residual: bool = False) -> Tensor:
        main = self._apply_conv_silu(f"{name}.main_conv", x)
        for index in range(self._count_csp_blocks(name)):
            hidden = self._apply_conv_silu(f"{name}.blocks.{index}.conv1", main)
            block_output = self._apply_conv_silu(f"{name}.blocks.{index}.conv2", hidden)
            main = block_output.add_(main) if residual else block_output
        shortcut = self._apply_conv_silu(f"{name}.short_conv", x)
        return self._apply_conv_silu(f"{name}.final_conv", torch.cat([main, shortcut], 1))

    def _count_csp_blocks(self, name: str) -> int:
        return next(index for index in itertools.count() if f"{name}.blocks.{index}.conv1" not in self.layers)

    def _run_backbone_stage(self, stage_number: int, x: Tensor) -> Tensor:
        x = self._apply_conv_silu(f"backbone.stage{stage_number}.0", x, 2)
        return self._run_csp_layer(f"backbone.stage{stage_number}.1", x, residual=True)

    def _run_early_stages(self, x: Tensor) -> Tensor:
        """The backbone up to a stride of 8 pixels."""
        x = torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)
        x = self._apply_conv_silu("backbone.stem.conv", x.contiguous(memory_format=torch.channels_last))
        return self._run_backbone_stage(2, self._run_backbone_stage(1, x))

    def _run_early_stages_reusing_padding(self, x: Tensor) -> Tensor:
        """Reuse the constant features of rows whose receptive field is only padding: about half, for a panorama."""
        first, second = (self._count_csp_blocks(f"backbone.stage{number}.1") for number in (1, 2))
        radius = 1 + math.ceil(first / 2) + second  # in cells
        rows = math.ceil(x.shape[2] / 8) + radius
        padding = min(8 * (rows + radius), self.size) - x.shape[2]
        computed = self._run_early_stages(F.pad(x, (0, 0, 0, padding), value=_PADDING_VALUE))[:, :, :rows]
        fine = torch.cat([computed, self._padding_features[:, :, rows:].expand(len(x), -1, -1, -1)], 2)
        return fine.contiguous(memory_format=torch.channels_last)

    def _run_backbone(self, x: Tensor) -> list[Tensor]:
        fine = self._run_early_stages_reusing_padding(x)
        middle = self._run_backbone_stage(3, fine)
        coarse = self._apply_conv_silu("backbone.stage4.0", middle, 2)
        pools = [self._apply_conv_silu("backbone.stage4.1.conv1", coarse)]
        for _ in range(3):  # pools of 5, 9 and 13, each from the one before
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self._apply_conv_silu("backbone.stage4.1.conv2", torch.cat(pools, 1))
        return [fine, middle, self._run_csp_layer("backbone.stage4.2", coarse)]

    def _run_neck(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> list[Tensor]:
        x, reduced = coarse, []
        for step, lateral in enumerate((middle, fine)):
            reduced.append(self._apply_conv_silu(f"neck.reduce_layers.{step}", x))
            joined = torch.cat([F.interpolate(reduced[-1], scale_factor=2), lateral], 1)
            x = self._run_csp_layer(f"neck.top_down_blocks.{step}", joined)
        levels = [x]
        for step, lateral in enumerate(reversed(reduced)):
            joined = torch.cat([self._apply_conv_silu(f"neck.downsamples.{step}", levels[-1], 2), lateral], 1)
            levels.append(self._run_csp_layer(f"neck.bottom_up_blocks.{step}", joined))
        return [self._apply_conv_silu(f"neck.out_convs.{level}", x) for level, x in enumerate(levels)]
