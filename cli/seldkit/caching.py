"""Filling a feature cache."""

from collections.abc import Sequence
from pathlib import Path

from seld_data.devices import validate_device_name
from seld_data.errors import SeldError
from seld_data.run_references import write_run_reference
from seld_data.settings import Settings, validate_choice
from seld_data.units import FORMATS
from seld_pipeline.caching import stage
from seld_pipeline.caching.request import CacheRequest
from seld_pipeline.executor import WAIT_MINUTES, Executor
from seld_pipeline.slurm import LOOPBACK
from seldkit.arguments import DEFAULT_CACHE, STORES, StrPath, StrPaths, to_name_list, to_optional_path, to_paths
from seldkit.cache_maintenance import build_project_run_references


class CachingFailed(SeldError):
    """Some recordings could not be cached. `outcome` also counts those that were."""

    def __init__(self, outcome: stage.CacheReport) -> None:
        super().__init__("\n".join(outcome.messages))
        self.outcome = outcome


def cache_features(
    sources: StrPaths,
    cache: StrPath = DEFAULT_CACHE,
    *,
    model: StrPath | None = None,
    features: Sequence[str] = (),
    without: Sequence[str] = (),
    format: str = "foa",
    settings: Settings | None = None,
    store: str = "zarr",
    device: str = "auto",
    detector_weights: StrPath | None = None,
    resnet_weights: StrPath | None = None,
    tagger_weights: StrPath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    sbatch: Sequence[str] | None = None,
    listen: str = LOOPBACK,
    wait: float = WAIT_MINUTES,
    shard: tuple[int, int] = (0, 1),
    force: bool = False,
) -> stage.CacheReport:
    """Cache the features and labels of a corpus. Only what is missing or has changed is computed.

    Args:
        sources: Corpus directories or manifests.
        cache: The cache directory.
        model: A recipe's name or .toml file, whose features are cached.
        features: Feature names or "module:Class" references, instead of `model`. The default is those of both papers.
        without: Features to exclude. "video" stands for all the built-in video features.
        format: The audio format to cache: "foa", "mic" or "stereo".
        settings: Feature settings, such as {"mel.bands": 128}, and source metadata, such as {"audio.order": "fuma"}.
        store: The file format of the arrays: "zarr" or "hdf5".
        device: "cpu", "cuda", "cuda:N", or "auto", which uses a GPU only for video.
        detector_weights: A YOLOX checkpoint to use instead of the download.
        resnet_weights: A ResNet-18 checkpoint to use instead of the download.
        tagger_weights: The file mn10_as_mAP_471.pt of the AudioSet tagger, to use instead of the download.
        workers: The number of local processes, or of Slurm jobs. With 0, everything runs in this process.
        scheduler: The address of a running Dask cluster.
        sbatch: Start the workers as Slurm jobs, with these sbatch options.
        listen: The address at which those jobs reach this machine.
        wait: The timeout, in minutes, for a cluster with no worker.
        shard: (i, n) computes only shard i of n, counted from 0.
        force: Allow the cache to stop listing its current corpus.

    Returns:
        A report with the `counts` of computed and reused recordings. It is accepted wherever the cache's path is.

    Raises:
        SeldError: Names every recording that failed, after all the others are cached.
    """
    format, names = validate_choice("format", format, FORMATS), to_name_list(features)
    if names and model:
        raise SeldError("Give only one of `features=...` and `model=...`.")
    if sbatch is not None and scheduler:
        raise SeldError("Use either Slurm workers or `scheduler=...`, not both.")
    if model:
        from seld_trainer.recipes.recipe import load_recipe

        recipe = load_recipe(str(model), settings)
        recipe.validate_settings(format)
        names, settings = recipe.get_features(format), recipe.get_required_feature_settings(format)
    files = {"detector_weights": detector_weights, "resnet_weights": resnet_weights, "tagger_weights": tagger_weights}
    weights = {option: to_optional_path(file) for option, file in files.items()}
    store, device = validate_choice("store", store, STORES), validate_device_name(device)
    if device == "mps":
        raise SeldError("Features are not computed on Apple's GPU. Give `device='mps'` only to `seldkit.train`.")
    request = CacheRequest(format, names, settings or {}, store, weights, shard, device, to_name_list(without))
    if force:  # the listed corpus may be replaced, and a run of format 1 has no stored reference to it
        for reference in build_project_run_references(Path(cache), only_training_corpus=True):
            write_run_reference(Path(cache), reference)
    outcome = stage.cache_features(
        to_paths(sources), Path(cache), request, Executor(workers, scheduler, sbatch, listen, wait), force
    )
    if outcome.failures:
        raise CachingFailed(outcome)
    return outcome
