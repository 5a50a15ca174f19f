"""Renames the state-dict keys of checkpoints that earlier releases wrote."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from seld_trainer.models.audio_visual import AudioVisualCrnn
from seld_trainer.models.conformer import ConformerLayer, ResNetConformer
from seld_trainer.models.layers import Separable
from seld_trainer.models.seldnet import AttentionLayer
from seld_trainer.models.swift import DirectionCorrection, PersonAttention, Swift

_RENAMED_ATTRIBUTES: dict[type, dict[str, str]] = {
    AttentionLayer: {"attend": "self_attn"},
    AudioVisualCrnn: {"sights": "embeddings"},
    ConformerLayer: {"before": "ffn1", "after": "ffn2", "attend": "self_attn", "convolve": "conv_module"},
    PersonAttention: {"pull": "log_gain"},
    DirectionCorrection: {"change": "correction"},
    ResNetConformer: {"project": "projection"},
    Separable: {"narrow": "depthwise3", "wide": "depthwise5", "fuse": "pointwise"},
    Swift: {
        "anchor": "log_look_weight",
        "confer": "cross_look",
        "eyes": "person_attention",
        "project": "projection",
        "scene": "scene_conv",
        "view": "look_conv",
        "weigh_fine": "fine_attention",
        "weigh_middle": "middle_attention",
    },
}


def migrate_state_dict(state: Mapping[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Return a `SeldModel` state dict with the current keys. `network` is that model's network."""
    for path, module in network.named_modules(prefix="network"):
        for module_type in type(module).__mro__:
            for old, new in _RENAMED_ATTRIBUTES.get(module_type, {}).items():
                if not hasattr(module, old):  # a custom subclass may define the old name
                    pattern = re.compile(rf"^{re.escape(path)}\.{old}\b")
                    state = {pattern.sub(f"{path}.{new}", key): values for key, values in state.items()}
    return dict(state)
