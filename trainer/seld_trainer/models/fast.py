"""Replacements for plain layers, which training and prediction apply by an explicit call.

A fast form has the same parameters and state-dict names as its block, and gives the same values and gradients to
rounding. At every call it falls back on the plain form if a layer inside has a hook or has been replaced.
Each gain is over the plain form, with both channels-last, on one CPU core.
With OMP_NUM_THREADS=1, `python benchmarks/inner.py block NAME fast` (or `textbook`) measures it, where NAME is in
brackets beside the gain.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from seld_trainer.models.layers import ConvPool, Separable

_POSITIONS_PER_GROUP = 16_000  # convolved at a time on a CPU, so that the result stays in cache
_CLIPS_PER_CORRELATION = 8  # enough to occupy the threads, and few enough for accurate float32 sums
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def optimize_for_cpu(network: nn.Module) -> nn.Module:
    """Replace submodules in place by their fast forms, and store convolution weights channels-last.

    Returns `network`. The result also runs on a GPU, but `torch.export` needs the plain form.
    """
    _replace_submodules(network, {ConvPool: FastConvPool, Separable: FastSeparable})
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and not nn.parameter.is_lazy(module.weight):
            module.to(memory_format=torch.channels_last)
    return network


def keep_recurrence_in_float32(network: nn.Module) -> nn.Module:
    """Replace recurrent submodules in place by forms that disable CUDA autocast. Returns `network`.

    Autocast runs them in float16 even when its dtype is bfloat16, and their gradients underflow in float16.
    """
    _replace_submodules(network, {nn.GRU: Float32GRU, nn.LSTM: Float32LSTM, nn.RNN: Float32RNN})
    return network


def _replace_submodules(network: nn.Module, subclasses: dict[type, type[nn.Module]]) -> None:
    """Each replacement is a shallow copy, so it has the original's parameters, buffers and hooks."""
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if name and (subclass := subclasses.get(type(module))):
            replacement = subclass.__new__(subclass)
            replacement.__setstate__(module.__getstate__())
            network.set_submodule(name, replacement)


class _Float32Recurrence(nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> Any:
        if not self.weight_hh_l0.is_cuda:
            return super().forward(input, hx)
        with torch.autocast("cuda", enabled=False):
            return super().forward(input.float(), hx)


class Float32GRU(_Float32Recurrence, nn.GRU): ...


class Float32LSTM(_Float32Recurrence, nn.LSTM): ...


class Float32RNN(_Float32Recurrence, nn.RNN): ...


def _can_skip_layer_calls(*layers: tuple[nn.Module, type]) -> bool:
    """Whether each layer has the expected type and no hook, so that its call can be skipped."""
    return not any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS) and all(
        type(layer) is expected_type and not any(getattr(layer, hooks) for hooks in _HOOKS)
        for layer, expected_type in layers
    )


class FastConvPool(ConvPool):
    """Faster in evaluation, and in training where it is a network's first layer on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        layers = (self.conv, nn.Conv2d), (self.bn, nn.BatchNorm2d), (self.relu, nn.ReLU), (self.pool, nn.MaxPool2d)
        if not _can_skip_layer_calls(*layers):
            return super().forward(x)
        if not self.bn.training:
            return self._forward_with_folded_norm(x)
        frozen = not all(parameter.requires_grad for parameter in self.parameters())
        if x.requires_grad or not x.is_cpu or frozen or self.bn.momentum is None:
            return self.pool(self.bn(self.conv(x))).relu()  # ReLU commutes with the pool, which leaves it less to do
        with torch.autocast(x.device.type, enabled=False):
            return self._forward_as_fused_input_layer(x.float()).relu_()

    def _forward_with_folded_norm(self, x: Tensor) -> Tensor:
        """In eval mode, batch norm is a fixed scale and shift, which the convolution can apply.

        Gain: 1.6 times, on the first block of `seldnet` [first-eval].
        """
        bn = self.bn
        assert bn.running_mean is not None and bn.running_var is not None
        scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
        weight, mean = self.conv.weight * scale[:, None, None, None], bn.running_mean
        bias = bn.bias - scale * (mean if self.conv.bias is None else mean - self.conv.bias)
        pooled = [self.pool(F.conv2d(group, weight, bias, padding=1)) for group in _split_into_cache_sized_groups(x)]
        return torch.cat([part.permute(0, 2, 3, 1) for part in pooled]).permute(0, 3, 1, 2).relu_()

    def _forward_as_fused_input_layer(self, x: Tensor) -> Tensor:
        """Training on an input that needs no gradient, without ever storing the full-size activations.

        Batch norm is monotonic in each filter, so it can follow the pool once its sign is folded into the
        weights, and the statistics that it needs follow from those of the patches.

        Gain: 5.1 times, forward and backward, on the first block of `seldnet` [first].
        """
        bn, weight = self.bn, self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        sign = torch.where(bn.weight < 0, -1.0, 1.0)
        pooled = _PooledConv.apply(x, weight * sign[:, None], self.pool.kernel_size)
        count, (center, covariance) = x.numel() // x.shape[1], _compute_patch_moments(x)
        mean, variance = weight @ center, ((weight @ covariance) * weight).sum(1).clamp(min=0)
        with torch.no_grad():
            assert bn.running_mean is not None and bn.running_var is not None and bn.momentum is not None
            bn.running_mean.lerp_(mean if self.conv.bias is None else mean + self.conv.bias, bn.momentum)
            assert bn.num_batches_tracked is not None
            bn.num_batches_tracked.add_(1)
            bn.running_var.lerp_(variance * count / (count - 1), bn.momentum)
        scale = bn.weight * (variance + bn.eps).rsqrt()
        return torch.addcmul(bn.bias - mean * scale, pooled.permute(0, 2, 3, 1), scale * sign).permute(0, 3, 1, 2)


def _split_into_cache_sized_groups(x: Tensor) -> tuple[Tensor, ...]:
    """The batch, in groups of clips that fit in the cache."""
    return x.split(max(1, _POSITIONS_PER_GROUP // (x.shape[2] * x.shape[3]))) if x.is_cpu else (x,)


def _compute_patch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of the patches of `x`. A patch is a 3x3 neighborhood, as (frame, bin, channel).

    With a border of further positions around `x`, the products of two cells of a patch sum to the autocorrelation of
    `x` at their lag, which is the weight gradient of a convolution. The border's own patches are then subtracted.
    """
    channels, correlations, borders = x.shape[1], [], []
    for group in x.split(_CLIPS_PER_CORRELATION):
        padded = F.pad(group, (2, 2, 2, 2))
        correlations.append(conv2d_weight(padded[:, :, 2:], (channels, channels, 3, 5), group))
        patches = padded.permute(0, 2, 3, 1).unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 1, 2, 4, 5, 3)
        sides = patches[:, 0], patches[:, -1], patches[:, 1:-1, 0], patches[:, 1:-1, -1]
        borders.append(torch.cat(sides, 1).reshape(-1, 9 * channels))
    later, border = torch.stack(correlations).sum(0), torch.cat(borders)
    by_lag = torch.cat([later[:, :, 1:].transpose(0, 1).flip(2, 3), later], 2)  # (channel, channel, 5 lags, 5 lags)
    products = by_lag.unfold(2, 3, 1).unfold(3, 3, 1).flip(2, 3).permute(2, 3, 0, 4, 5, 1).reshape(9 * channels, -1)
    count = x.numel() // channels
    mean = (x.permute(0, 2, 3, 1).flatten(0, 1).sum(0).sum(0).repeat(9) - border.sum(0)) / count
    return mean, (products - border.T @ border) / count - mean.outer(mean)


class _PooledConv(torch.autograd.Function):
    """Max pool of a 3x3 convolution, whose `weight` is (filter, cell of a patch).

    Only the maximum of each pooling window has a gradient, so the weights' gradient is a weighted sum of the patches
    at the argmax indices.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pool: tuple[int, int]) -> Tensor:
        kernels = weight.view(len(weight), 3, 3, -1).permute(0, 3, 1, 2)
        results = [
            F.max_pool2d(F.conv2d(group, kernels, padding=1), pool, return_indices=True)
            for group in _split_into_cache_sized_groups(x)
        ]
        ctx.save_for_backward(x, *(argmax for _, argmax in results))
        return torch.cat([peaks.permute(0, 2, 3, 1) for peaks, _ in results]).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        x, *argmaxes = ctx.saved_tensors
        (_, channels, frames, bins), sums = x.shape, []
        for group, argmax, part in zip(
            _split_into_cache_sized_groups(x), argmaxes, gradient.split(len(argmaxes[0])), strict=True
        ):
            padded = F.pad(group, (1, 1, 1, 1)).permute(0, 2, 3, 1).flatten(2)
            rows = padded.unfold(2, 3 * channels, channels).flatten(0, 2)  # a patch is three, `bins` apart
            indices = _flatten_by_filter(argmax + torch.arange(len(group))[:, None, None, None] * (frames + 2) * bins)
            weights = _flatten_by_filter(part)
            thirds = [
                F.embedding_bag(indices, rows[i * bins :], per_sample_weights=weights, mode="sum") for i in range(3)
            ]
            sums.append(torch.cat(thirds, 1))
        return None, torch.stack(sums).sum(0), None


def _flatten_by_filter(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(1).contiguous()


class FastSeparable(Separable):
    """One merged kernel, and a faster backward pass on a CPU.

    Gain: 1.9 times, forward and backward, on a middle block of `av-dsc` [separable].
    """

    def forward(self, x: Tensor) -> Tensor:
        if not _can_skip_layer_calls((self.depthwise3, nn.Conv2d), (self.depthwise5, nn.Conv2d)):
            return super().forward(x)
        kernel = self.depthwise5.weight + F.pad(self.depthwise3.weight, (1, 1, 1, 1))  # the sum of the two, in one pass
        if not x.is_cpu:
            return self.pointwise(_convolve_depthwise(x, kernel))
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return self.pointwise(_Depthwise.apply(x.to(dtype), kernel.to(dtype)))  # autocast does not reach `backward`


def _convolve_depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    return F.conv2d(x, kernel, padding=2, groups=x.shape[1])


class _Depthwise(torch.autograd.Function):
    """Computes both gradients as forward convolutions, which is several times faster than torch's CPU backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return _convolve_depthwise(x, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, kernel = ctx.saved_tensors
        parts = [
            _convolve_depthwise(_to_channels_first(clip)[None], _to_channels_first(g)[:, None])
            for clip, g in zip(x, gradient, strict=True)
        ]
        input_gradient = _convolve_depthwise(gradient, kernel.flip(2, 3)) if ctx.needs_input_grad[0] else None
        return input_gradient, torch.stack(parts).sum(0).view_as(kernel)


def _to_channels_first(clip: Tensor) -> Tensor:
    """Leave channels-last order a row at a time, which stays in cache."""
    return clip.transpose(0, 1).contiguous().transpose(0, 1).contiguous()
