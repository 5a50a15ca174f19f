"""The sbatch options of a sweep's jobs: arrays within the site's limit, and a table job that needs no GPU."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from seld_pipeline.slurm import run_slurm_command

_DEFAULT_ARRAY_LIMIT = 1001
_GPU_OR_NODE_OPTION = re.compile(
    r"-[GNn]|--gres[= ].*gpu|--(gres-flags|nodes|ntasks|gpu|tres-per-task|(cpus|mem)-per-gpu)"
)
_PLACEMENT = re.compile(r"-[pCq]|--(partition|constraint|qos)")


def get_slurm_array_size_limit() -> int:
    """The site's limit. An array may have this many tasks, and each one's index must be below it."""
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", run_slurm_command("scontrol", "show", "config"))
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT))


def split_into_job_arrays(steps: Sequence[int], max_array_size: int) -> dict[int, str]:
    """Split ascending `steps` into job arrays, as {index offset: index list such as "0-3,7"}."""
    arrays = {}
    for part, group in itertools.groupby(steps, lambda step: step // max_array_size):
        indices = [step % max_array_size for step in group]
        runs = [[i for _, i in run] for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
        arrays[part * max_array_size] = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return arrays


def _group_options_with_values(words: Sequence[Any]) -> list[list[str]]:
    """Each option together with its value, which may be a separate word."""
    groups: list[list[str]] = []
    for word in map(str, words):
        if word.startswith("-") or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def get_sbatch_options(slurm: Mapping[str, Any], kind: str) -> list[str]:
    """The options of the "features", "train" or "table" job, from the sweep's [slurm].

    By default the table job uses the train options minus GPUs and extra nodes, and the partition of the features job
    if there is one.
    """
    if kind != "table":
        return [*map(str, slurm["all"] + slurm[kind])]

    def remove_gpu_options(words: Sequence[Any]) -> list[list[str]]:
        return [group for group in _group_options_with_values(words) if not _GPU_OR_NODE_OPTION.match(" ".join(group))]

    groups = _group_options_with_values(slurm["table"]) or remove_gpu_options(slurm["train"])
    placement = [group for group in _group_options_with_values(slurm["features"]) if _PLACEMENT.match(group[0])]
    if placement and not slurm["table"]:
        groups = [group for group in groups if not _PLACEMENT.match(group[0])] + placement
    return [word for group in remove_gpu_options(slurm["all"]) + groups for word in group]
