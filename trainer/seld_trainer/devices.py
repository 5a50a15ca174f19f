"""Device selection, compute precision and random state."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from seld_data.devices import resolve_device_name

_MIN_BFLOAT16_CAPABILITY = 8  # the major compute capability of Ampere, such as the A100


def select_device(name: str = "auto") -> torch.device:
    """Return the device named auto, cpu, cuda, cuda:N or mps. Raises SeldError with the cause if it is unusable."""
    return torch.device(resolve_device_name(name, torch))


def get_compute_dtype(device: torch.device, network: torch.nn.Module, mixed_precision: bool) -> torch.dtype:
    """Return float32 or, with `mixed_precision`, the 16-bit type for which the device has instructions.

    On a CPU, bfloat16 slows some networks down, so a network must declare that it gains.
    """
    is_faster_on_cpu = getattr(network, "cpu_bfloat16", False) and torch.cpu._is_avx512_bf16_supported()
    if mixed_precision and device.type == "cpu" and is_faster_on_cpu:
        return torch.bfloat16
    if not mixed_precision or device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= _MIN_BFLOAT16_CAPABILITY else torch.float16


def use_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` would also seed every other GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def use_device_and_seed(device: torch.device, seed: int) -> Iterator[None]:
    """Make `device` current and seed it. The caller's device and random state are restored afterwards."""
    device_type, indices = ("cuda", []) if device.type == "cpu" else (device.type, [device.index or 0])
    current_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current_device, torch.random.fork_rng(indices, device_type=device_type):
        seed_generators(seed, device)
        yield
