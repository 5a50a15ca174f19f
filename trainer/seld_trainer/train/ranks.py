"""Data-parallel training under `torchrun`.

Each rank takes an equal slice of every batch. Only rank 0 validates and writes files. A single process is rank 0 of 1,
and then no method communicates.
"""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seld_data.devices import validate_device_name
from seld_data.errors import SeldError
from seld_data.machine import get_rank_and_world_size
from seld_trainer.devices import select_device

_PROCESS_GROUP_TIMEOUT = timedelta(hours=2)  # must cover a validation; a dead rank is detected immediately


def select_rank_device(name: str) -> torch.device:
    """Like `select_device`, but under `torchrun` each process gets the GPU of its LOCAL_RANK."""
    if get_rank_and_world_size()[1] == 1 or (name := validate_device_name(name)) == "cpu":
        return select_device(name)
    if name not in ("auto", "cuda"):
        raise SeldError(f"Several processes cannot all use `device={name!r}`. Choose auto, cuda or cpu.")
    process_count, gpu_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if process_count > gpu_count > 0:
        raise SeldError(f"This node has {gpu_count} GPUs for {process_count} processes. Start one process per GPU.")
    if gpu_count and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return select_device(name)


@dataclass(frozen=True)
class Ranks:
    """This process's `rank`, and the `count` of ranks. Every rank must call the same methods in the same order."""

    rank: int = 0
    count: int = 1

    @classmethod
    def join_process_group(cls, device: torch.device) -> Self:
        """CPU collectives use gloo; CUDA collectives use NCCL."""
        rank, count = get_rank_and_world_size()
        if count > 1 and not dist.is_initialized():
            try:
                backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
            except (ValueError, RuntimeError) as error:
                raise SeldError(
                    f"WORLD_SIZE is {count}, but the other processes cannot be reached ({error}). "
                    "Start them with torchrun, or unset WORLD_SIZE."
                ) from None
            atexit.register(dist.destroy_process_group)
        return cls(rank, count)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def get_batch_slice(self, batch_size: int) -> slice:
        """Return this rank's slice of a batch. `batch_size` is the total over all ranks."""
        size, remainder = divmod(batch_size, self.count)
        if remainder:
            raise SeldError(
                f"batch={batch_size} is not divisible by the {self.count} processes. "
                f'Use `settings={{"batch": {(size + 1) * self.count}}}`, or another number of processes.'
            )
        return slice(self.rank * size, (self.rank + 1) * size)

    def is_equal_on_all_ranks(self, value: object) -> bool:
        """This is also a barrier."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return all(other == value for other in values)

    def all_reduce_max(self, *values: float) -> Sequence[float]:
        """Return the maximum of each value over the ranks, without synchronizing with a GPU."""
        if self.count == 1:
            return values
        maxima = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
        return maxima.tolist()

    def all_reduce_mean(self, values: Tensor) -> None:
        """Replace the values with their mean over the ranks."""
        if self.count > 1:
            dist.all_reduce(values)
            values /= self.count

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank gets its result, or raises its SeldError."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None, None]  # the result, and the error message
        if self.is_rank_zero:
            try:
                outcome[0] = function()
            except SeldError as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise SeldError(outcome[1])
        return outcome[0]

    def wrap_distributed(self, module: nn.Module) -> nn.Module:
        """Return a module whose backward pass averages the gradients over the ranks."""
        if self.count == 1:
            return module
        # Some parameters get no gradient, such as a bias before batch norm, or those of a skipped layer.
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
