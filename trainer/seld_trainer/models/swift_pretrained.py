"""swift-pretrained: a small network on the cached outputs of a frozen AudioSet tagger, for three looks per step.

Most classes have only a few dozen training clips, so the two questions are kept apart. *What* a look holds is a linear
correction of the tagger's own scores, averaged along the source's track. *Whether* it holds a source at a step is
learned from cues that all classes share.

A step is one label frame. The order of the looks changes every 2 s, so tracks are defined by direction alone.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seld_data.features.tagger import LOOK_COUNT, LOOK_FIELDS
from seld_data.tagger.beamformer import compute_angular_kernel
from seld_data.tagger.classes import match_class_name
from seld_trainer.shapes import Shapes

_TRACK_CONCENTRATION = 20  # a look 15 degrees away counts half as the same source
_TIME_WINDOWS = ((-1.5, 1), (1.5, 1), (0, 6), (0, 40))  # the center and the decay length of each, in steps
_EMBEDDING_GAIN, _OFFSET_GAIN = 0.6, 0.3  # they scale the two learned terms of a class score, and their learning rates
# Of the logarithm of the prior, in a class score. The learned terms fit the training sounds better than they fit unseen
# ones, and the prior does not, so inference weights it more.
_TRAINING_PRIOR_WEIGHT, _INFERENCE_PRIOR_WEIGHT = 0.5, 1.0
_MIN_PROBABILITY = 1e-4
_UNMATCHED_GAIN = 0.01  # of every AudioSet class, in the prior of a class whose name matches none
_MIN_STRENGTH = 0.02
_PADDING_LOGIT = -20.0
_PAIR_CUES, _PAIR_WIDTH = 5, 16


class SwiftPretrained(nn.Module):
    """Maps the `tagger` feature to the prediction of `LookClasses`.

    Args:
        shapes: The input and output sizes. A class whose name is STARSS's or AudioSet's starts from the tagger's score.
        width: The size of the hidden state.
        layers: The number of layers that exchange information along tracks.
        dropout: The fraction of the tagger's outputs that is hidden from the classifier, for a whole training clip.
    """

    raw_inputs = ["tagger"], ["tagger_mic"]
    classes_compete = True
    classifier_head: ClassVar = {
        "members": ("class",),
        "classifier": ("class",),
        "class_offsets": ("class",),
        "head": ("axis",),
    }
    members: Tensor  # (class, AudioSet class): the weights of the probabilities whose sum is a class's prior
    time_weights: Tensor  # (window, step * look, step * look)

    def __init__(self, shapes: Shapes, width: int = 64, layers: int = 2, dropout: float = 0.5) -> None:
        super().__init__()
        self.dropout, window_count = dropout, len(_TIME_WINDOWS)
        if width % window_count or not 0 <= dropout < 1:
            raise ValueError(f"width must be a multiple of {window_count}, and dropout must be from 0 to below 1")
        self.register_buffer("members", torch.full((shapes.classes, LOOK_FIELDS["logits"]), _UNMATCHED_GAIN))
        for index, name in enumerate(shapes.class_names):
            if match := match_class_name(name):
                self.members[index] = 0
                self.members[index, match.members] = match.gain
        self.register_buffer("time_weights", _build_time_window_weights(shapes.frames), persistent=False)
        self.classifier = nn.Linear(LOOK_FIELDS["embedding"], shapes.classes)
        self.cue_layer = nn.Linear(2 * LOOK_FIELDS["spectrum"] + 4, width)
        self.track_layers = nn.ModuleList(_make_mlp(2 * width, width, width) for _ in range(layers))
        self.pooling = nn.Linear(width, 2 * (1 + window_count))
        self.pair_layer = _make_mlp(_PAIR_CUES, _PAIR_WIDTH, _PAIR_WIDTH)
        self.summary = nn.Linear(width + _PAIR_WIDTH + 2, width)
        self.head = nn.Linear(width, shapes.axes - 2)  # presence, and any distance
        self.class_offsets = nn.Linear(width, shapes.classes, bias=False)
        for layer in (self.classifier, self.pooling, self.class_offsets):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """`inputs["tagger"]` is (batch, step, look, value). Below, a token is one look at one step."""
        direction, strength, spectrum, embedding, logits = inputs["tagger"].split(list(LOOK_FIELDS.values()), 3)
        scores = self._compute_class_scores(embedding, logits).float()
        with torch.autocast(scores.device.type, enabled=False):  # 16 bits cannot resolve the angles between looks
            return self._predict_looks(scores, direction, (strength.relu() + _MIN_STRENGTH).log(), spectrum)

    def _predict_looks(
        self, scores: Tensor, direction: Tensor, log_strength: Tensor, spectrum: Tensor
    ) -> dict[str, Tensor]:
        look_shape, directions = direction.shape[1:3], F.normalize(direction.flatten(1, 2), dim=2)
        tracks = compute_angular_kernel(directions, directions, _TRACK_CONCENTRATION)[:, None] * self.time_weights

        hidden = self.cue_layer(_compute_look_cues(log_strength, spectrum)).flatten(1, 2)  # (batch, token, width)
        for layer in self.track_layers:  # each time window gathers its own slice of the hidden state
            context = tracks @ hidden.unflatten(2, (len(_TIME_WINDOWS), -1)).transpose(1, 2)
            hidden = hidden + layer(torch.cat([hidden, context.transpose(1, 2).flatten(2)], 2))

        class_pooling, direction_pooling = self.pooling(hidden).chunk(2, 2)
        scores = _average_along_tracks(scores.flatten(1, 2), tracks, class_pooling, log_strength.flatten(1, 2))
        directions = _average_along_tracks(directions, tracks, direction_pooling, log_strength.flatten(1, 2))
        hidden, scores, directions = (x.unflatten(1, look_shape) for x in (hidden, scores, directions))
        scores = scores + _OFFSET_GAIN * self.class_offsets(hidden)
        log_probabilities, total = scores.log_softmax(3), scores.logsumexp(3, keepdim=True)

        # A class's probability is that of any source in the look, times its share among the classes.
        probabilities = log_probabilities.exp().detach()
        pairs = self._compute_look_pair_features(probabilities, direction, log_strength, spectrum)
        summary = self.summary(torch.cat([hidden, pairs, probabilities.amax(3, keepdim=True), total / 4], 3))
        outputs = self.head(summary.relu())
        is_padding = (direction == 0).all(3, keepdim=True)  # or digital silence
        joint = F.logsigmoid(outputs[..., :1].masked_fill(is_padding, _PADDING_LOGIT)) + log_probabilities
        positions = torch.cat([F.normalize(directions, dim=3, eps=1e-6), F.softplus(outputs[..., 1:] + 1.5)], 3)
        return {"logits": joint - (1 + _MIN_PROBABILITY - joint.exp()).log(), "positions": positions}

    def _compute_class_scores(self, embedding: Tensor, logits: Tensor) -> Tensor:
        """Return (batch, step, look, class): the logarithm of each class's prior, plus a linear correction."""
        # Neighboring steps have nearly the same values, so separate masks would average out.
        mask = F.dropout(torch.full_like(embedding[:, :1, :1], _EMBEDDING_GAIN), self.dropout, self.training)
        priors = logits.sigmoid() @ self.members.T + _MIN_PROBABILITY
        prior_weight = _TRAINING_PRIOR_WEIGHT if self.training else _INFERENCE_PRIOR_WEIGHT
        return self.classifier(embedding * mask) + prior_weight * priors.log()

    def _compute_look_pair_features(
        self, probabilities: Tensor, direction: Tensor, log_strength: Tensor, spectrum: Tensor
    ) -> Tensor:
        """Summarize each look's relation to the others. A reflection resembles a stronger look of the same step."""
        shape = F.normalize(spectrum - spectrum.mean(3, keepdim=True), dim=3, eps=1e-3)
        level = spectrum.mean(3, keepdim=True)
        similarities = [values @ values.mT for values in (probabilities, direction, shape)]
        cues = torch.stack([*similarities, log_strength - log_strength.mT, level - level.mT], 4)
        is_other = 1 - torch.eye(LOOK_COUNT, device=cues.device)[..., None]
        return (self.pair_layer(cues) * is_other).sum(3)


def _make_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size))


def _build_time_window_weights(step_count: int) -> Tensor:
    """Return (window, token, token) weights, which sum to 1 over the steps."""
    steps = torch.arange(step_count).repeat_interleave(LOOK_COUNT)
    offsets = steps - steps[:, None]
    weights = torch.stack([(-(offsets - center).abs() / decay).exp() for center, decay in _TIME_WINDOWS])
    return LOOK_COUNT * F.normalize(weights * (weights > 1e-4), 1, 2)  # tiny weights would give slow subnormal products


def _compute_look_cues(log_strength: Tensor, spectrum: Tensor) -> Tensor:
    """Return each look's strength and spectrum, both as they are and relative to the other looks."""
    level, relative_spectrum = spectrum.mean(3, keepdim=True), spectrum - spectrum.mean(2, keepdim=True)
    relative_strength = log_strength - log_strength.amax(2, keepdim=True)
    cues = [log_strength, relative_strength, level + 5, relative_spectrum.mean(3, keepdim=True)]
    return torch.cat([*cues, (spectrum - level) / 4, relative_spectrum / 2], 3)


def _average_along_tracks(values: Tensor, tracks: Tensor, pooling: Tensor, log_strength: Tensor) -> Tensor:
    """Return a weighted mean of (batch, token, size) values over the nearby tokens with a similar direction.

    `tracks` is (batch, window, token, token). `pooling` is (batch, token, 1 + window): the logarithms of each token's
    weight in the means of others, and of the weight that it gives to each time window.
    """
    weights = (pooling[..., :1] + log_strength / 2).clamp(-8, 8).exp()
    sums = tracks.flatten(1, 2) @ torch.cat([weights * values, weights], 2)
    sums = (sums.unflatten(1, (tracks.shape[1], -1)) * pooling[..., 1:].softmax(2).mT[..., None]).sum(1)
    return sums[..., :-1] / (sums[..., -1:] + 1e-8)
