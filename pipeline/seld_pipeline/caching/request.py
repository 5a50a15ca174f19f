"""A request to cache features, and its resolution into variants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seld_data.corpus.recordings import Corpus
from seld_data.errors import SeldError
from seld_data.features import FEATURES, Variant, add_companions, check_settings, configure_feature, find_feature
from seld_data.features.registry import PAPER_FEATURES
from seld_data.migrations.variants import adopt_stored_code_hash
from seld_data.settings import Settings
from seld_pipeline.extractor import resolve_variant


@dataclass(frozen=True)
class CacheRequest:
    """What to cache. With no `features`, every feature of the two papers that the corpus supports."""

    format: str = "foa"
    features: Sequence[str] = ()
    settings: Settings = field(default_factory=dict)
    store: str = "zarr"
    weights: Mapping[str, Path | None] = field(default_factory=dict)  # by `Feature.weights_option`
    shard: tuple[int, int] = (0, 1)
    device: str = "auto"
    without: Sequence[str] = ()  # features to leave out; "video" stands for all of that source


@dataclass
class ResolvedVariants:
    variants: list[Variant] = field(default_factory=list)
    weights: dict[str, str] = field(default_factory=dict)  # the path of each feature's weights, if it has any
    weights_errors: dict[str, SeldError] = field(default_factory=dict)  # by source kind


def resolve_variants(request: CacheRequest, corpus: Corpus, stored: Sequence[Variant] = ()) -> ResolvedVariants:
    """`stored` are the variants in the cache. Missing weights are recorded, so that the audio is still cached."""
    settings, resolved = check_settings(request.settings), ResolvedVariants()
    for name in list_feature_names(request, corpus):
        feature = configure_feature(name, settings)
        try:
            custom_weights = request.weights.get(feature.weights_option)
            variant, weights = resolve_variant(feature, settings, request.store, custom_weights)
        except SeldError as error:
            if feature.source == "audio" or not feature.weights_option:
                raise
            resolved.weights_errors[feature.source] = error
            continue
        resolved.variants.append(adopt_stored_code_hash(variant, stored))
        if weights:
            resolved.weights[name] = weights
    return resolved


def expand_feature_names(names: Sequence[str]) -> set[str]:
    """The named features and their companions. "video" stands for every built-in video feature."""
    video = [name for name, feature in FEATURES.items() if feature.source == "video"]
    for name in names:
        if name == "labels" or (name not in (*FEATURES, "video") and ":" not in name):
            known = ", ".join(other for other in FEATURES if other != "labels")
            raise SeldError(f"{name} cannot be dropped. Name video, a custom module:Class, or any of {known}.")
    return {*add_companions([member for name in names for member in (video if name == "video" else [name])])}


def list_feature_names(request: CacheRequest, corpus: Corpus) -> list[str]:
    """The requested features, with their companions and the labels."""
    has_video = any(recording.video for recording in corpus.recordings)
    supported = [name for name in PAPER_FEATURES if request.format in FEATURES[name].formats]
    names = list(request.features) or [name for name in supported if has_video or FEATURES[name].source == "audio"]
    excluded = expand_feature_names(request.without)
    if not (names := [name for name in names if name not in excluded]):
        raise SeldError(f"Without {', '.join(request.without)}, no feature is left to cache.")
    for name in names:
        if find_feature(name, request.format).source == "video" and not has_video:
            raise SeldError(f"{name} needs video, and no recording has any. Videos pair with audio by name.")
    return add_companions([*names, "labels"])
