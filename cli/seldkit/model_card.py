"""The README.md of a saved model. Text from the user appears only in escaped table cells."""

from seld_data.display import Table
from seld_data.features import FEATURES
from seld_data.microphones import describe_direction_ambiguity, get_channel_count
from seld_data.storage.files import read_json
from seld_data.storage.protected_writer import ProtectedWriter
from seld_trainer.models.config import ModelConfig
from seld_trainer.runs.record import Run
from seld_trainer.runs.results import hash_best_checkpoints
from seld_trainer.scoring.tables import format_metric

_HEADER = """---
library_name: seldkit
pipeline_tag: audio-classification
tags: [sound-event-localization-and-detection]
---

# A seldkit model

It detects sound events and their directions. `DIR` is this directory, or `hf://owner/name` on the Hugging Face Hub:

```sh
seld predict recording.wav --run DIR -o predictions
```
"""
_MICROPHONES = {"foa": "first-order ambisonics", "mic": "STARSS's tetrahedral array", "stereo": "stereo"}


def format_model_card(config: ModelConfig, run: Run | None) -> str:
    microphone = _MICROPHONES.get(config.microphone, f"an array at x y z = {config.microphone} (meters)")
    properties = [
        ["property", "value"],
        ["microphone", f"{microphone}, {get_channel_count(config.microphone)} channels"],
        ["network", config.network],
        ["features", ", ".join(config.features)],
    ]
    notes = [describe_direction_ambiguity(config.microphone), *map(_describe_feature_weights, config.features)]
    sections = {
        "Input": Table(properties, filter(None, notes)),
        "Classes": _build_class_table(config, run),
        "Scores": _build_score_table(run),
        "Lineage": _build_lineage_table(run),
    }
    return _HEADER + "".join(f"\n## {title}\n\n{table.to_markdown()}" for title, table in sections.items())


def _describe_feature_weights(name: str) -> str | None:
    if name not in FEATURES or not (option := FEATURES[name].weights_option):
        return None
    return (
        f"The pretrained weights of the feature {name} are not in this directory. Prediction downloads the default "
        f"file once, or reads the one given as --{option.replace('_', '-')}. It must be the file used in training."
    )


def _build_class_table(config: ModelConfig, run: Run | None) -> Table:
    def describe_class_outputs(name: str) -> str:
        if run and name in run.unlearned_classes:
            return "nothing: it had no training example"
        return "direction, distance" if config.distance and name not in config.classes_without_distance else "direction"

    rows = [[index, name, describe_class_outputs(name)] for index, name in enumerate(config.classes)]
    return Table([["index", "class", "predicts"], *rows])


def _build_score_table(run: Run | None) -> Table:
    """Only scores that the run has stored for these weights are listed."""
    rows = []
    for path in sorted(run.path.glob("scores_*.json")) if run else ():
        provenance = ProtectedWriter("scores").get_provenance(path)
        if run and provenance and provenance.weights == hash_best_checkpoints([run]):
            metrics = read_json(path)["official"]["macro"].items()
            values = ", ".join(f"{name} {format_metric(name, value)}" for name, value in metrics)
            rows.append([path.stem.removeprefix("scores_"), values])
    notes = ["Measured on the test split of the training corpus." if rows else "It was not scored before it was saved."]
    return Table([["metrics", "macro average"], *rows], notes)


def _build_lineage_table(run: Run | None) -> Table:
    if run is None:
        return Table([["property", "value"], ["weights", "EfficientAT's mn10_as (MIT), trained on AudioSet"]])
    rows: list[list[object]] = [
        ["recipe", f"{run.recipe.name}, seed {run.seed}"],
        ["recordings trained or validated on", sum(map(len, run.lineage.names.values()))],
        ["data hash", run.data],
        ["initial weights hash", run.init or "none"],
        ["chosen on a test fold", "yes, so the scores are optimistic" if run.lineage.chosen_on_test else "no"],
    ]
    note = "The weights file has the names and fingerprints of those recordings, for leak checks, but no audio."
    return Table([["property", "value"], *rows], [note])
