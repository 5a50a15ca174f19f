"""Registry names of the built-in networks and outputs. Runs store these names, so that modules can move."""

from typing import Any

from seld_data.errors import SeldError
from seld_data.plugins import load_class

BUILT_IN_CLASSES = {
    "network": {
        "audio-visual": "seld_trainer.models.audio_visual:AudioVisualCrnn",
        "conformer": "seld_trainer.models.conformer:ResNetConformer",
        "einv2": "seld_trainer.models.einv2:Einv2",
        "pretrained-detector": "seld_trainer.models.detector:PretrainedDetector",
        "seldnet": "seld_trainer.models.seldnet:SeldNet",
        "stereo-seldnet": "seld_trainer.models.seldnet:StereoSeldNet",
        "swift": "seld_trainer.models.swift:Swift",
        "swift-pretrained": "seld_trainer.models.swift_pretrained:SwiftPretrained",
    },
    "output": {
        "accdoa": "seld_trainer.outputs:Accdoa",
        "look-classes": "seld_trainer.outputs.look_classes:LookClasses",
        "look-wise": "seld_trainer.outputs.look_wise:LookWise",
        "multi-accdoa": "seld_trainer.outputs:MultiAccdoa",
        "track-wise": "seld_trainer.outputs:TrackWise",
    },
}
_REGISTRY_NAMES = {reference: name for classes in BUILT_IN_CLASSES.values() for name, reference in classes.items()}


def to_registry_name(reference: str) -> str:
    """Return the registry name of a built-in `module:Class`. Any other reference is returned unchanged."""
    return _REGISTRY_NAMES.get(reference, reference)


def resolve_class(reference: str, base_class: type, role: str) -> Any:
    """Import the class with this registry name or `module:Class` reference. `role` is "network" or "output"."""
    classes = BUILT_IN_CLASSES[role]
    if reference not in classes and ":" not in reference:
        raise SeldError(
            f"Cannot find the {role} {reference}. Choose from {', '.join(classes)}, or write a custom class as "
            "module:Class."
        )
    return load_class(classes.get(reference, reference), base_class, role)
