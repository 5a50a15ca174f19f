"""Loss scaling for float16, in which small gradients underflow and large values overflow."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MIN_SCALE = 2.0**-10  # 26 skipped steps below the initial scale, which counts as divergence


class LossScaler:
    """A `GradScaler` that also restores the buffers after a skipped step, with no host synchronization.

    `GradScaler` protects only the parameters from an overflow. The forward pass has already written it to the running
    statistics of batch norm, which would reach the checkpoint, and to the loss, which would end the run.
    """

    def __init__(self, buffers: Iterable[Tensor], device: torch.device) -> None:
        self.grad_scaler = torch.amp.GradScaler(device.type)
        self._buffers = [buffer for buffer in buffers if buffer.is_floating_point()]
        self._one, self._last_loss = torch.ones((), device=device), torch.zeros((), device=device)
        self.save_buffers()

    def save_buffers(self) -> None:
        """Call this after loading weights. Each step that is not skipped updates the copies."""
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]

    def step_optimizer(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
        """Step unless a gradient overflows. Returns the loss, or the previous loss if this one overflowed too."""
        old_scale = self.grad_scaler.scale(self._one)
        self.grad_scaler.scale(loss).backward()
        self.grad_scaler.step(optimizer)
        self.grad_scaler.update()
        new_scale = self.grad_scaler.scale(self._one)
        skipped = new_scale < old_scale
        with torch.no_grad():
            for buffer, saved in zip(self._buffers, self._saved_buffers, strict=True):
                buffer.copy_(torch.where(skipped, saved, buffer, out=saved))
            loss = torch.where(skipped & ~loss.isfinite() & (new_scale > _MIN_SCALE), self._last_loss, loss)
            self._last_loss.copy_(loss)
        return loss
