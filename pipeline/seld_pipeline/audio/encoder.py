"""Embeddings from a frozen Whisper or wav2vec 2.0-style encoder, through the `encoder` extra."""

import os
import threading
from functools import lru_cache
from typing import Any

import numpy as np
import soxr
import torch

from seld_data.errors import SeldError, format_truncated_list
from seld_data.features.encoder import ENCODER_RATE
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.chunked import ChunkedExtractor

_HALF_WINDOW = 200  # samples of padding that center the 25 ms frames of wav2vec 2.0
_OPTIONAL_PARAMETER = "masked_spec_embed"  # used only in training, and absent from many checkpoints
_MODEL_LOCK = threading.Lock()  # transformers loads models and records hidden states through shared state


@lru_cache(1)
def _load_hf_encoder(directory: str, digest: str, device: Any) -> tuple[Any, Any]:
    """Return the encoder and its preprocessor. `digest` invalidates the `lru_cache` when the files change."""
    try:
        from transformers import AutoConfig, AutoFeatureExtractor, AutoModel
        from transformers.utils import logging
    except ImportError as error:
        raise SeldError(f'Embeddings need the encoder extra ({error}). Run: pip install ".[encoder]"') from None
    load_options = {"trust_remote_code": False, "local_files_only": True}
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # otherwise every worker logs the weights of the unused head
    logging.disable_progress_bar()
    try:
        preprocessor = AutoFeatureExtractor.from_pretrained(directory, **load_options)
        is_whisper = AutoConfig.from_pretrained(directory, **load_options).model_type == "whisper"
        # An explicit attn_implementation prevents the model's config from selecting a kernel to download. "sdpa" is
        # faster on Whisper's 1,500 frames, but some other encoders do not support it.
        model, report = AutoModel.from_pretrained(
            directory,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="sdpa" if is_whisper else "eager",
            output_loading_info=True,
            **load_options,
        )
    except Exception as error:  # damaged files raise errors of several libraries
        raise SeldError(f"Cannot load the encoder in {directory} ({type(error).__name__}: {error})") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
    if missing := [
        key for key in report["missing_keys"] if key != _OPTIONAL_PARAMETER and not key.startswith("decoder.")
    ]:
        names = format_truncated_list(sorted(missing), 3)
        raise SeldError(f"The weights in {directory} lack {names}. Download the model again.")
    if preprocessor.sampling_rate != ENCODER_RATE:
        raise SeldError(
            f"The encoder in {directory} takes audio at {preprocessor.sampling_rate} Hz, not {ENCODER_RATE}."
        )
    return (model.encoder if is_whisper else model).eval().to(device), preprocessor


class Embeddings(ChunkedExtractor):
    def compute_chunk(self, samples: np.ndarray, row_count: int) -> np.ndarray:
        mono, layer = soxr.resample(samples[:, 0], SAMPLE_RATE, ENCODER_RATE), self.settings["layer"]
        with _MODEL_LOCK, torch.random.fork_rng(devices=[]):  # some models use the RNG in eval mode
            model, preprocessor = _load_hf_encoder(os.path.dirname(self.weights), self.settings["weights"], self.device)
            if model.config.model_type != "whisper":
                mono = np.pad(mono, _HALF_WINDOW)
            values = preprocessor(mono, sampling_rate=ENCODER_RATE, return_tensors="pt")[model.main_input_name]
            with torch.inference_mode():
                output = model(values.to(self.device), output_hidden_states=layer >= 0)
        states = output.hidden_states[layer] if layer >= 0 else output.last_hidden_state  # (1, frame, width)
        return states[0, self.context_rows : self.context_rows + row_count].cpu().numpy()
