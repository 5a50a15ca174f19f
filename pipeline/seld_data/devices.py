"""Device selection, and the diagnosis of an unusable GPU.

This package does not import torch, so a function that needs it takes the module as an argument.
"""

import logging
import os
import re
import warnings
from typing import Any

from seld_data.errors import SeldError

log = logging.getLogger("seldkit")
# torch 2.14 is the last release with a wheel for CUDA 12, and only 12.6's covers GPUs older than Turing.
_CUDA_12_WHEEL = (
    "pip install --force-reinstall 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126"
)
_DEFAULT_WHEEL = "pip install --force-reinstall torch torchvision"
_CPU_ADVICE = "To use the CPU instead, pass `device='cpu'`, or set CUDA_VISIBLE_DEVICES to an empty string."
_CUDA_13_MIN_CAPABILITY = (7, 5)  # compute capability; a V100 has 7.0 and a P100 6.0


def validate_device_name(name: object) -> str:
    """The name in lower case, if it is auto, cpu, cuda, cuda:N or mps. A `torch.device` stands for its name."""
    text = str(name).lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", text):
        raise SeldError(f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    return text


def resolve_device_name(name: str, torch: Any) -> str:
    """The device that `name` stands for, as "cpu", "mps" or "cuda:N", after a test computation.

    "auto" is a CUDA GPU if there is one, and otherwise the CPU. If the job was given a GPU that torch cannot use,
    "auto" raises SeldError, since the job would hold that GPU for days while it ran on the CPU.
    """
    kind, _, index = validate_device_name(name).partition(":")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise SeldError("`device='mps'` needs a Mac with Apple's GPU, and torch finds none. Use `device='cpu'`.")
    if kind in ("cpu", "mps"):
        return kind
    with warnings.catch_warnings(record=True, action="always") as caught:  # torch warns of a GPU that it cannot use
        available = torch.cuda.is_available()
    if available:
        return _require_working_gpu(int(index) if index else None, torch)
    if requirement := describe_gpu_allocation() if kind == "auto" else f"`device={str(name)!r}` was given":
        raise SeldError(f"{requirement}, but {_diagnose_missing_cuda(torch)} {_CPU_ADVICE}")
    if caught:
        log.warning(f"Using the CPU, because {_diagnose_missing_cuda(torch)}")
    return "cpu"


def describe_gpu_allocation() -> str:
    """A sentence naming the variable that allocates a GPU to this job, or "" if none does."""
    for variable in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        if (value := os.environ.get(variable)) is not None:
            return "" if value in ("", "-1", "NoDevFiles") else f"This job was given a GPU ({variable}={value})"
    return ""


def _diagnose_missing_cuda(torch: Any) -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. On a machine with internet, run: {_DEFAULT_WHEEL}."
    try:
        torch.cuda.init()
        reason = "none is visible"
    except RuntimeError as error:
        reason = str(error).partition(". ")[0]
    if "too old" in reason or "insufficient" in reason:
        return (
            f"the NVIDIA driver is too old for CUDA {torch.version.cuda}, which this torch was built for. CUDA 13 "
            f"needs driver 580, and CUDA 12 needs 525. Have the driver updated or, from 525 up, run: {_CUDA_12_WHEEL}."
        )
    return f"torch sees no GPU here ({reason}). Check that nvidia-smi lists one in this job, or in this container."


def _require_working_gpu(index: int | None, torch: Any) -> str:
    """torch reports a GPU as available even if the wheel has no kernels for it, so run one small sum on it."""
    gpu_count = torch.cuda.device_count()
    if index is not None and index >= gpu_count:
        raise SeldError(f"There is no cuda:{index}. This job sees {gpu_count} GPUs, which are counted from 0.")
    try:
        index = torch.cuda.current_device() if index is None else index
        torch.ones(2, device=f"cuda:{index}").sum().item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if "no kernel image" not in reason:
            raise SeldError(
                f"The GPU cannot be used ({reason}). See with nvidia-smi whether another program holds it. "
                + _CPU_ADVICE
            ) from None
        capability = tuple(torch.cuda.get_device_capability(index))
        raise SeldError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, has no code for the "
            f"{torch.cuda.get_device_name(index)} (compute capability {capability[0]}.{capability[1]}). Run: "
            f"{_CUDA_12_WHEEL if capability < _CUDA_13_MIN_CAPABILITY else _DEFAULT_WHEEL}. {_CPU_ADVICE}"
        ) from None
    return f"cuda:{index}"
