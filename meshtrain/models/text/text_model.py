"""What the models of text have in common."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.models.interface import Batch, Model, Rate, Tokens, adjustable
from meshtrain.models.text.heads import Embedding, VocabularyHead, padded_vocab
from meshtrain.models.transformer.stack import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextModel(Model):
    """A Transformer and a vocabulary head. Each subclass describes the fields."""

    transformer: Transformer
    lengths: Mapping[str, PositiveInt] = adjustable()
    embedding: VocabularyHead = dataclasses.field(default_factory=Embedding)
    z_loss: NonNegativeFloat = adjustable(0.0)
    label_smoothing: Rate = adjustable(0.0)

    def length(self, feature: str) -> Dimension:
        """The dimension `length` of a feature's rows."""
        if feature not in self.lengths:
            raise UserError(
                f"{type(self).__name__} needs a length for {feature!r}, "
                f"but TASK_FEATURE_LENGTHS is {dict(self.lengths)}"
            )
        return Dimension("length", self.lengths[feature])

    def embed(self, ids: Tensor, batch: Batch) -> Tensor:
        """From `[batch, length]` to `[batch, length, d_model]`."""
        return self.embedding.embed(ids, batch.vocabulary.size, self.transformer.model_dim)

    def encode(self, tokens: Tokens, batch: Batch, **options: Any) -> Tensor:
        """Runs the encoder, in which a token sees its whole example: `[batch, length, d_model]`.

        `options` are further arguments of the `Transformer`.
        """
        x = self.embed(tokens.ids, batch)
        with mt.variable_scope("encoder"):
            vocab = padded_vocab(batch.vocabulary.size)
            hidden, _ = self.transformer(x, tokens, training=batch.training, vocab=vocab, **options)
        return hidden

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, size: int, training: bool
    ) -> dict[str, Tensor]:
        """Each label's loss terms, over the first `size` entries of the last dimension of `logits`.

        The regularisers act in training only, so an evaluation's loss is the log of a perplexity.
        """
        classes = logits.shape[-1]
        terms = {"cross_entropy": layers.softmax_cross_entropy_with_logits(logits, labels, classes)}
        if not training or not (self.label_smoothing or self.z_loss):
            return terms

        log_z = mt.reduce_logsumexp(logits, classes)  # The log of the softmax's normaliser.
        if self.label_smoothing:
            is_real_class = mt.range(classes) < size
            mean_logit = mt.reduce_sum(mt.where(is_real_class, logits, 0), classes) / size
            uniform_loss = log_z - mean_logit  # The cross-entropy if every class were as likely.
            terms["cross_entropy"] += self.label_smoothing * (uniform_loss - terms["cross_entropy"])
        if self.z_loss:
            terms["z_loss"] = self.z_loss * mt.square(log_z)
        return terms


def add_losses(terms: Mapping[str, Tensor], weights: Tensor) -> None:
    """Adds each term to the graph's loss, under its own name."""
    for name, values in terms.items():
        mt.add_loss(name, values, weights)
