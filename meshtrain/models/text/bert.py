"""BERT: an encoder that fills in masked tokens, or classifies a text."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated

import gin
from pydantic import Field, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, TokenFeature
from meshtrain.language.features import Features
from meshtrain.layers.linear import bias
from meshtrain.models.interface import Batch, Tokens, adjustable
from meshtrain.models.text.text_model import TextModel, add_losses
from meshtrain.models.transformer.config import ACTIVATIONS
from meshtrain.models.transformer.stack import Transformer


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedLM(TextModel):
    """Reads the plain tokens of `targets`, and draws fresh masks for them at every step."""

    mask_rate: Annotated[float, Field(gt=0, le=1)] = adjustable(0.15)

    def features(self) -> Features:
        return {"targets": TokenFeature(self.length("targets"))}

    def loss(self, batch: Batch) -> None:
        tokens = batch.tokens("targets")
        corrupted, slots = self._corrupt(tokens, batch)
        hidden = self.encode(tokens._replace(ids=corrupted), batch)
        # Only the chosen positions go through the head, a fifth of BERT-base's work otherwise.
        chosen = mt.einsum([mt.cast(slots, hidden.dtype), hidden], ["batch", "masked", "d_model"])
        labels = mt.reduce_sum(mt.where(slots, tokens.ids, 0), tokens.length)
        weights = mt.reduce_any(slots, tokens.length)
        logits = self.logits(chosen, batch)
        add_losses(
            self.cross_entropy(logits, labels, batch.vocabulary.size, batch.training), weights
        )
        mt.summary("masked_accuracy", mt.equal(mt.argmax(logits, "vocab"), labels), weights)

    def predict(self, batch: Batch) -> Tensor:
        """The likeliest token at every position."""
        hidden = self.encode(batch.tokens("targets"), batch)
        return mt.argmax(self.logits(hidden, batch), "vocab")

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        transformer = self.transformer
        with mt.variable_scope("masked_lm"):
            hidden = transformer.dense(hidden, transformer.model_dim, "transform")
            hidden = transformer.normalize(ACTIVATIONS[transformer.activation](hidden))
        logits = self.embedding.logits(hidden, batch.vocabulary.size)
        with mt.variable_scope("masked_lm"):
            return logits + bias(logits.shape["vocab"])

    def _corrupt(self, tokens: Tokens, batch: Batch) -> tuple[Tensor, Tensor]:
        """The ids to encode, and a one-hot map from `length` to the `masked` slots to predict.

        Of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay.
        """
        vocabulary, shape = batch.vocabulary, tokens.ids.shape
        if vocabulary.mask is None:
            raise mt.UserError("MaskedLM needs a vocabulary with a [MASK] token")
        chosen = tokens.real & (mt.random_uniform(shape) < self.mask_rate)
        for special in (vocabulary.bos, vocabulary.eos):
            if special is not None:
                chosen &= mt.not_equal(tokens.ids, special)
        slot = mt.cumsum(mt.cast(chosen, "int32"), tokens.length, exclusive=True)
        masked = Dimension("masked", self._slot_count())
        chosen &= slot < masked.size
        fate = mt.random_uniform(shape)
        random_ids = mt.random_uniform(shape, 0, vocabulary.size, "int32")
        replaced = mt.where(
            fate < 0.8, vocabulary.mask, mt.where(fate < 0.9, random_ids, tokens.ids)
        )
        return mt.where(chosen, replaced, tokens.ids), mt.one_hot(slot, masked, bool) & chosen

    def _slot_count(self) -> int:
        """Three standard deviations above the mean, so that few rows have to mask less."""
        length = self.length("targets").size
        mean = self.mask_rate * length
        return min(length, math.ceil(mean + 3 * math.sqrt(mean * (1 - self.mask_rate))))


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Classifier(TextModel):
    """Gives the text of `inputs` one of `labels`. A row packs up to `examples_per_row` texts."""

    labels: Annotated[Sequence[str | int], Field(min_length=2)]
    examples_per_row: PositiveInt = adjustable(16)

    def features(self) -> Features:
        examples = Dimension("examples", self.examples_per_row)
        return {
            "inputs": TokenFeature(self.length("inputs")),
            "label": TokenFeature(examples, limit=len(self.labels)),
        }

    def loss(self, batch: Batch) -> None:
        labels = batch.tokens("label")
        logits = self.logits(batch, labels.segments)
        add_losses(
            self.cross_entropy(logits, labels.ids, len(self.labels), batch.training), labels.real
        )
        mt.summary("accuracy", mt.equal(mt.argmax(logits, "classes"), labels.ids), labels.real)

    def predict(self, batch: Batch) -> Tensor:
        return mt.argmax(self.logits(batch, mt.ones(batch.dim, "int32")), "classes")

    def score(self, batch: Batch) -> Tensor:
        logits = self.logits(batch, mt.ones(batch.dim, "int32"))
        label = mt.gather(batch["label"], mt.constant(0), "examples")
        return -layers.softmax_cross_entropy_with_logits(logits, label, "classes")

    def logits(self, batch: Batch, segments: Tensor) -> Tensor:
        tokens, transformer = batch.tokens("inputs"), self.transformer
        pooled = pooled_output(transformer, self.encode(tokens, batch), tokens, segments)
        pooled = mt.dropout(pooled, batch.training, rate=transformer.dropout_rate)
        classes = Dimension("classes", len(self.labels))
        return mt.cast(transformer.dense(pooled, classes, "classifier"), "float32")


def pooled_output(
    transformer: Transformer, hidden: Tensor, tokens: Tokens, segments: Tensor
) -> Tensor:
    """A vector for each example named in `segments`, made from the state of its first token."""
    first = mt.equal(segments, tokens.segments) & mt.equal(tokens.positions, 0) & tokens.real
    states = mt.einsum([mt.cast(first, hidden.dtype), hidden], reduced_dims=tokens.length)
    return mt.tanh(transformer.dense(states, transformer.model_dim, "pooler"))
