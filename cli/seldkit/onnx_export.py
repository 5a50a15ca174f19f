"""Exports a model, with its features and normalization, as one ONNX graph from samples to activations."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from seld_data.errors import SeldError
from seld_data.microphones import get_channel_count
from seld_data.units import LABEL_HOP, SAMPLE_RATE
from seld_pipeline.audio.blocks import MARGIN
from seld_pipeline.audio.spectral import Mel
from seld_pipeline.audio.traced import TracedArrays, WindowBatch
from seld_pipeline.extractor import Extractor, make_extractor
from seld_trainer.inference.windows import plan_sliding_windows
from seld_trainer.models.seld_model import SeldModel

_SILENCE_DB = -100.0


class WaveformModel(nn.Module):
    """Maps (batch, sample, channel) windows to the activations of their central hop, (batch, label frame, ...).

    NaN samples mark what lies outside the recording. The features there are padded as in `ArraySource`.
    """

    def __init__(self, model: SeldModel) -> None:
        super().__init__()
        self.model, self.arrays, self.plan = model, TracedArrays(), plan_sliding_windows(model)
        self.extractors = _create_exportable_extractors(model)

    def forward(self, samples: Tensor, recording_peak: Tensor) -> tuple[Tensor, Tensor]:
        """`recording_peak`, (channel,), is the highest level of `mel` in the recording in dB, which sets its floor.

        The second result is that peak, raised to each window's own: (batch, channel).
        """
        is_inside = ~samples[:, MARGIN:-MARGIN, 0].isnan()
        block = WindowBatch(self.arrays, samples.where(~samples.isnan(), 0).permute(2, 0, 1))
        features, peak = {}, recording_peak.expand_as(samples[:, 0])
        for name, extractor in self.extractors.items():
            rows = self._compute_padded_feature_rows(extractor, block, is_inside)
            if isinstance(extractor, Mel):
                peak = peak.maximum(rows.amax((1, 3)))
                rows = rows.maximum(extractor.compute_level_floor(peak)[:, None, :, None])
            features[name] = rows.to(getattr(torch, extractor.variant.dtype)).float()  # the rounding of the cache
        activations = self.model.compute_activations(features)
        return activations[:, self.plan.list_kept_output_steps(activations.shape[1])], peak

    def _compute_padded_feature_rows(self, extractor: Extractor, block: WindowBatch, is_inside: Tensor) -> Tensor:
        hop = extractor.variant.hop
        rows = extractor(block).unflatten(1, (-1, block.length // hop)).movedim(0, 2)
        is_valid = is_inside[:, hop - 1 :: hop]
        if extractor.feature.is_zero_in_silence:
            return rows * is_valid[..., None, None]
        first = is_valid.int().argmax(1, keepdim=True)
        nearest = first + (is_valid.long().cumsum(1) - 1).clamp(min=0)
        return rows.gather(1, nearest[..., None, None].expand_as(rows))


def _create_exportable_extractors(model: SeldModel) -> dict[str, Extractor]:
    if model.layout.visual:
        raise SeldError("An audio-visual model cannot be exported to ONNX, because the graph takes only audio.")
    if (rotations := model.config.inference.rotations) > 1:
        raise SeldError(
            f"rotations={rotations} cannot be exported to ONNX, because the rotations are averaged in NumPy. "
            "Import the weights with `init=..., steps=0` and rotations=1, and save that run."
        )
    extractors = {name: make_extractor(variant) for name, variant in model.layout.variants.items()}
    for name, extractor in extractors.items():
        if type(extractor).compute_rows is not Extractor.compute_rows:
            raise SeldError(f"The feature {name} cannot be exported to ONNX, because it is computed in chunks.")
        if (hop := extractor.settings.get("hop", extractor.variant.hop)) != extractor.variant.hop:
            raise SeldError(
                f"{name}.hop={hop} cannot be exported to ONNX, because its rows drift from the other features' by an "
                "offset that depends on the position in the recording."
            )
    return extractors


def export_onnx(model: SeldModel) -> bytes:
    """Return the content of model.onnx. Its metadata has the window sizes and the decoding settings, as JSON."""
    if not find_spec("onnxscript"):
        raise SeldError('ONNX export needs the onnx extra. Run: pip install ".[onnx]"')
    graph, config = WaveformModel(model).eval(), model.config
    window_samples = config.clip * model.layout.hop + 2 * MARGIN
    channel_count = get_channel_count(config.microphone)
    example = torch.zeros(2, window_samples, channel_count), torch.full((channel_count,), _SILENCE_DB)
    with torch.no_grad(), _suppress_exporter_output():
        graph(*example)
        try:
            program = torch.export.export(graph, example, dynamic_shapes=[{0: torch.export.Dim("batch")}, None])
            # The exporter's optimizer takes constants up to 1e-8 for zero, which would remove the features' epsilons.
            exported = torch.onnx.export(
                program,
                dynamic_shapes=[{0: "batch"}, None],
                output_names=["activations", "peak"],
                optimize=False,
                verbose=False,
            )
        except Exception as error:  # the exporter raises many types for a custom network
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise SeldError(f"torch cannot export the network {config.network} to ONNX: {reason}") from error
    metadata = {
        "sample_rate": SAMPLE_RATE,
        "hop_samples": graph.plan.hop * LABEL_HOP,
        "lead_samples": graph.plan.margin * model.layout.hop + MARGIN,
        "output": config.output,
        "classes": config.classes,
        "thresholds": model.thresholds.tolist(),
        "smoothing_seconds": config.inference.smoothing,
    }
    assert exported is not None
    exported.model.metadata_props["seldkit"] = json.dumps(metadata)
    import onnx_ir

    peak_input = exported.model.graph.inputs[1]  # an input that is also an initializer is optional
    peak_input.const_value = onnx_ir.tensor(example[1].numpy(), name=peak_input.name)
    exported.model.graph.register_initializer(peak_input)
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with paths of this machine
    return exported.model_proto.SerializeToString()


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
