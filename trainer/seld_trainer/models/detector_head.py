"""Chooses one class per look from the tagger's output: through AudioSet's classes, or by similarity to examples."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seld_data.tagger.classes import TaggerClass, get_class_prior_gain, load_audioset_classes
from seld_data.tagger.network import CLASS_COUNT, EMBEDDING_SIZE

_COMPETITOR_WEIGHT = 0.5  # of the margin by which the best AudioSet class exceeds the chosen class
_HALF_SCORE_PROBABILITY = 0.02
_CERTAIN_PROBABILITY = 0.75
_MIN_DESCENDANT_RATIO = 0.4  # of a class's probability to that of an ancestor that it replaces
_KERNEL_WIDTH, _RIDGE = 0.3, 0.3  # of the kernel ridge regression on examples
_HALF_SCORE_SIMILARITY, _SIMILARITY_EXPONENT = 0.7, 12  # of a look's tags to those of the nearest example


class DetectorHead(nn.Module):
    """Its buffers define the classes. `set_tagger_classes` and `fit_examples` fill them."""

    prior_gains: Tensor  # (AudioSet class,)
    members: Tensor  # (class, AudioSet class), 0 or 1
    gains: Tensor  # (class,)
    descendants: Tensor  # (class, other class): 1 if the other class is a more specific kind of the first
    examples: Tensor  # (example, feature): the unit embedding, then the tag vector
    example_labels: Tensor  # (example,)
    example_weights: Tensor  # (example, class)

    def __init__(self, class_count: int, example_count: int) -> None:
        super().__init__()
        self.has_examples = example_count > 0
        self.register_buffer("prior_gains", torch.tensor([get_class_prior_gain(index) for index in range(CLASS_COUNT)]))
        self.register_buffer("members", torch.zeros(class_count, CLASS_COUNT))
        self.register_buffer("gains", torch.zeros(class_count))
        self.register_buffer("descendants", torch.zeros(class_count, class_count))
        if self.has_examples:
            self.register_buffer("examples", torch.zeros(example_count, EMBEDDING_SIZE + CLASS_COUNT))
            self.register_buffer("example_labels", torch.zeros(example_count, dtype=torch.int64))
            self.register_buffer("example_weights", torch.zeros(example_count, class_count))

    def set_tagger_classes(self, classes: Sequence[TaggerClass]) -> None:
        """Define the first `len(classes)` classes."""
        by_member = {entry.members[0]: index for index, entry in enumerate(classes) if len(entry.members) == 1}
        for index, entry in enumerate(classes):
            self.members[index, entry.members], self.gains[index] = 1, entry.gain
            common = set.intersection(*({*load_audioset_classes()[member].ancestors} for member in entry.members))
            self.descendants[[by_member[other] for other in common & by_member.keys()], index] = float(entry.gain > 0)

    def fit_examples(self, embeddings: Tensor, probabilities: Tensor, labels: Tensor) -> None:
        """Fit a kernel ridge regression to one-hot labels."""
        self.examples.copy_(self._compute_example_features(embeddings, probabilities))
        self.example_labels.copy_(labels)
        kernel = self._compute_kernel_to_examples(self.examples) + _RIDGE * torch.eye(len(labels))
        self.example_weights.copy_(torch.linalg.solve(kernel, F.one_hot(labels, len(self.gains)).float()))

    def forward(self, embeddings: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return each look's class index, and its score from 0 to 1. An example class that scores 0.5 has priority."""
        index, score = self._classify_by_tags(probabilities)
        if not self.has_examples:
            return index, score
        example_index, example_score = self._classify_by_examples(embeddings, probabilities)
        use_example = example_score > score.clamp(max=0.5)
        return example_index.where(use_example, index), example_score.where(use_example, score)

    def compute_tag_vectors(self, probabilities: Tensor) -> Tensor:
        """Return unit vectors whose dot product measures how alike two sets of AudioSet probabilities are."""
        return F.normalize((probabilities * self.prior_gains).sqrt(), dim=-1)

    def _classify_by_tags(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Choose a subtree, its best class, and then the most specific of that class's probable descendants."""
        summed = probabilities @ self.members.T
        # A gain below 1 favors specific classes, and must not let an unrelated class beat an almost certain one.
        is_certain = (summed > _CERTAIN_PROBABILITY) & (self.gains > 0)
        root_score, root = torch.maximum(summed * self.gains, summed * is_certain).max(-1)
        summed = summed * (self.descendants[root] + F.one_hot(root, len(self.gains)))
        best_index = (summed * self.gains).argmax(-1)
        is_probable = summed > _MIN_DESCENDANT_RATIO * summed.gather(-1, best_index[..., None])
        candidates = summed * self.descendants[best_index] * is_probable
        specific, specific_index = (candidates * (candidates @ self.descendants.T == 0)).max(-1)
        margin = ((probabilities * self.prior_gains).amax(-1) - root_score).clamp(min=0)
        score = root_score / (root_score + _COMPETITOR_WEIGHT * margin + _HALF_SCORE_PROBABILITY)
        return specific_index.where(specific > 0, best_index), score

    def _classify_by_examples(self, embeddings: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The regression chooses the class. The score rejects a look whose tags resemble no example of that class."""
        features = self._compute_example_features(embeddings, probabilities)
        index = (self._compute_kernel_to_examples(features) @ self.example_weights).argmax(-1)
        similarity = self.compute_tag_vectors(probabilities) @ self.examples[:, EMBEDDING_SIZE:].T
        nearest = (similarity * (self.example_labels == index[..., None])).amax(-1)
        odds = (nearest / _HALF_SCORE_SIMILARITY) ** _SIMILARITY_EXPONENT
        return index, odds / (1 + odds)

    def _compute_example_features(self, embeddings: Tensor, probabilities: Tensor) -> Tensor:
        return torch.cat([F.normalize(embeddings, dim=-1), self.compute_tag_vectors(probabilities)], -1)

    def _compute_kernel_to_examples(self, features: Tensor) -> Tensor:
        return ((features @ self.examples.T / 2 - 1) / _KERNEL_WIDTH).exp()
