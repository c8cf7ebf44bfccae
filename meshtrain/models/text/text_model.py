"""What the models of text have in common."""

import dataclasses
from collections.abc import Mapping

from pydantic import NonNegativeFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.models.interface import Batch, Model, Rate, Tokens, adjustable
from meshtrain.models.text.heads import Embedding, VocabularyHead
from meshtrain.models.transformer.stack import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextModel(Model):
    transformer: Transformer
    lengths: Mapping[str, PositiveInt] = adjustable()
    embedding: VocabularyHead = dataclasses.field(default_factory=Embedding)
    z_loss: NonNegativeFloat = adjustable(0.0)
    label_smoothing: Rate = adjustable(0.0)

    def length(self, feature: str) -> Dimension:
        if feature not in self.lengths:
            raise UserError(
                f"{type(self).__name__} needs a length for {feature!r}, "
                f"but TASK_FEATURE_LENGTHS is {dict(self.lengths)}"
            )
        return Dimension("length", self.lengths[feature])

    def embed(self, ids: Tensor, batch: Batch) -> Tensor:
        return self.embedding.embed(ids, batch.vocabulary.size, self.transformer.model_dim)

    def encode(self, tokens: Tokens, batch: Batch) -> Tensor:
        """The hidden states of tokens that see their whole example."""
        x = self.embed(tokens.ids, batch)
        with mt.variable_scope("encoder"):
            return self.transformer(x, tokens, training=batch.training)[0]

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, size: int, training: bool
    ) -> dict[str, Tensor]:
        """Each label's loss terms, over the first `size` entries of the last dimension of `logits`.

        The regularisers act in training only, so an evaluation's loss is the log of a perplexity.
        """
        classes = logits.shape[-1]
        terms = {"cross_entropy": layers.softmax_cross_entropy_with_logits(logits, labels, classes)}
        if training and (self.label_smoothing or self.z_loss):
            log_z = mt.reduce_logsumexp(logits, classes)
        if training and self.label_smoothing:
            total = mt.reduce_sum(mt.where(mt.range(classes) < size, logits, 0), classes)
            uniform = log_z - total / size
            terms["cross_entropy"] += self.label_smoothing * (uniform - terms["cross_entropy"])
        if training and self.z_loss:
            terms["z_loss"] = self.z_loss * mt.square(log_z)
        return terms


def add_losses(terms: Mapping[str, Tensor], weights: Tensor) -> None:
    for name, values in terms.items():
        mt.add_loss(name, values, weights)
