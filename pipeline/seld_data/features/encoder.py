"""Embeddings from a pretrained audio encoder in Hugging Face's format. `seld_pipeline.audio.encoder` computes them."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from seld_data.errors import SeldError
from seld_data.features.base import Feature
from seld_data.features.moves import Moves, Tensor
from seld_data.settings import Settings
from seld_data.storage.files import read_json

ENCODER_RATE = 16_000
STRIDE = 320  # samples at that rate from one embedding to the next
_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


class Encoder(Feature):
    """One embedding every 20 ms, of the first channel: W in FOA, or else the first microphone."""

    extractor = "seld_pipeline.audio.encoder:Embeddings"
    defaults: ClassVar[Settings] = {"model": "", "layer": -1}
    piece, context = 26.0, 2.0  # together the 30 s that Whisper takes
    separate = True

    def check(self) -> None:
        if not self.settings["model"]:
            raise SeldError(
                f"Name the pretrained model with `settings={{'{self.name}.model': 'NAME'}}`, where NAME is a directory "
                "or a Hugging Face id such as openai/whisper-tiny."
            )

    def find_weights(self, given: Path | None) -> list[Path]:
        """The model's config.json, then its other files."""
        model = self.settings["model"]
        files = _list_model_files(Path(model)) if os.path.isdir(model) else _download_model_files(model)
        if not files:
            raise SeldError(
                f"The encoder {model} needs {_CONFIGS[0]}, {' or '.join(_CONFIGS[1:])}, and {_WEIGHTS[0]}. Weights in "
                "pickled files, such as pytorch_model.bin, are never loaded; convert them to safetensors."
            )
        return files

    @property
    def shape(self) -> tuple[int, ...]:
        """(width,), as the model's config states it."""
        config = read_json(Path(self.weights or self.find_weights(None)[0]))
        width, layer_count = self._read_width_and_layer_count(config if isinstance(config, dict) else {})
        if not -1 <= self.settings["layer"] <= layer_count:
            raise SeldError(f"{self.name}.layer must be from 0 to {layer_count} for this model, or -1 for its output.")
        return (width,)

    def _read_width_and_layer_count(self, config: dict[str, Any]) -> tuple[int, int]:
        """The embedding width and the layer count."""
        if not config.keys() & {"quantization_config", "transformers_weights"}:  # these would load other files
            with suppress(KeyError, TypeError, ValueError):
                if config["model_type"] == "whisper":
                    return int(config["d_model"]), int(config["encoder_layers"])
                if math.prod(config["conv_stride"]) == STRIDE and not config.get("add_adapter"):
                    return int(config["hidden_size"]), int(config["num_hidden_layers"])
        raise SeldError(
            f"{self.settings['model']} is not an unquantised Whisper, or an encoder like wav2vec 2.0, HuBERT and WavLM "
            "with one frame every 20 ms. For another model, write a custom feature, as docs/extending.md shows."
        )

    def swapped(self, rows: Tensor, moves: Moves) -> Tensor:
        """No swap changes W. In an array, another microphone becomes the first, with a near-equal signal."""
        return rows


def _list_model_files(directory: Path) -> list[Path]:
    """The files that are loaded, or [] if one is missing."""
    config, preprocessor, processor = (directory / name for name in _CONFIGS)
    # transformers 5 nests the preprocessor's settings in the processor's file, which then takes precedence.
    is_nested = processor.is_file() and read_json(processor).keys() & {"feature_extractor", "audio_processor"}
    configs, weights = [config, processor if is_nested else preprocessor], [directory / _WEIGHTS[0]]
    if not weights[0].is_file() and (index := directory / _WEIGHTS[1]).is_file():
        weights = [index, *(directory / name for name in sorted({*read_json(index).get("weight_map", {}).values()}))]
    is_complete = all(file.is_file() and file.suffix in (".json", ".safetensors") for file in configs + weights)
    return configs + weights if is_complete else []


def _download_model_files(model: str) -> list[Path]:
    """A model in the local hub cache is used without a request, so that compute nodes need no network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, _CONFIGS[0])
        files = _list_model_files(Path(cached).parent) if isinstance(cached, str) else []
        return files or _list_model_files(Path(snapshot_download(model, allow_patterns=[*_CONFIGS, *_WEIGHTS])))
    except Exception as error:  # the exception types depend on the hub's HTTP library
        raise SeldError(
            f"The encoder {model} is not a directory, and could not be downloaded from Hugging Face "
            f"({type(error).__name__}). Check the name, or download the model and name its directory."
        ) from None
