"""Fake CUDA tensors, which have metadata and no values.

They follow CUDA's rules for devices and for autocast, so they catch a tensor left on the CPU, an operation that
autocast forbids, and a step that synchronizes. They do not test streams, cuDNN, memory or gradients.
"""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from seld_data.units import TRACKS

GPU = torch.device("cuda:0")
_MODE = FakeTensorMode(allow_non_fake_inputs=True)  # a single mode, since constants are cached by device


def _run_fake_gru(self, x, state=None):
    """cuDNN's GRU has no fake kernel. Under autocast it would run in float16, where its gradients underflow."""
    assert x.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    assert x.device == self.weight_ih_l0.device
    return x.new_empty(*x.shape[:2], self.hidden_size * (1 + self.bidirectional)), None


def _run_fake_adam(parameters, *_, lr, **__):
    """Fused Adam has no fake kernel for a tensor `lr`."""
    assert {tensor.device for tensor in (*parameters, lr)} == {GPU}


@contextmanager
def use_fake_gpu(capability=(8, 0)):
    """Within the block, `GPU` can be used as a device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: capability >= (8, 0))
        patch.setattr(torch.cuda, "manual_seed", lambda _: None)
        patch.setattr(torch, "_fused_adam_", _run_fake_adam)
        patch.setattr(torch, "_fused_adamw_", _run_fake_adam)
        patch.setattr(torch.nn.GRU, "forward", _run_fake_gru)
        patch.setattr(torch.nn.functional, "one_hot", partial(torch.nn.functional.one_hot, num_classes=TRACKS))
        with _MODE:
            yield patch


def move_module(module, device=GPU):
    """`Module.to` cannot replace real tensors with fake ones."""
    for submodule in module.modules():
        for name, p in submodule.named_parameters(recurse=False):
            submodule._parameters[name] = torch.nn.Parameter(torch.empty_like(p, device=device), p.requires_grad)
        for name, buffer in submodule.named_buffers(recurse=False):
            submodule._buffers[name] = torch.empty_like(buffer, device=device)
    return module
