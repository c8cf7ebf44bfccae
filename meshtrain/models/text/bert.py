"""BERT: an encoder that fills in masked tokens, or classifies a text."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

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
    """BERT's pretraining: reads the plain tokens of `targets`, and masks some anew at every step.

    Args:
        transformer: The encoder.
        lengths: The sequence length of `targets`.
        embedding: The vocabulary head.
        z_loss: The weight of a loss on the square of the softmax's log-normaliser.
        label_smoothing: The share of each label that is spread over the whole vocabulary.
        mask_rate: The chance that a token is chosen to be predicted.
    """

    mask_rate: Annotated[float, Field(gt=0, le=1)] = adjustable(0.15)

    def features(self) -> Features:
        return {"targets": TokenFeature(self.length("targets"))}

    def loss(self, batch: Batch) -> None:
        tokens = batch.tokens("targets")
        corrupted, slots = self._corrupt(tokens, batch)  # slots: [batch, length, masked]
        hidden = self.encode(tokens._replace(ids=corrupted), batch)
        # Only the chosen positions go through the head, a fifth of BERT-base's work otherwise.
        chosen = mt.einsum([mt.cast(slots, hidden.dtype), hidden], ["batch", "masked", "d_model"])
        labels = mt.reduce_sum(mt.where(slots, tokens.ids, 0), tokens.length)  # [batch, masked]
        is_filled = mt.reduce_any(slots, tokens.length)  # [batch, masked]
        logits = self.head(chosen, batch)  # [batch, masked, vocab]
        terms = self.cross_entropy(logits, labels, batch.vocabulary.size, batch.training)
        add_losses(terms, weights=is_filled)
        mt.summary("masked_accuracy", mt.equal(mt.argmax(logits, "vocab"), labels), is_filled)

    def predict(self, batch: Batch) -> Tensor:
        """The likeliest token at every position: `[batch, length]`."""
        return mt.argmax(self.logits(batch), "vocab")

    def logits(self, batch: Batch) -> Tensor:
        return self.head(self.encode(batch.tokens("targets"), batch), batch)

    def head(self, hidden: Tensor, batch: Batch) -> Tensor:
        """BERT's prediction head: from `[..., d_model]` to `[..., vocab]`."""
        transformer = self.transformer
        activation = ACTIVATIONS[transformer.activation]
        with mt.variable_scope("masked_lm"):
            hidden = activation(transformer.dense(hidden, transformer.model_dim, "transform"))
            hidden = transformer.normalize(hidden)
        # Outside the scope, since the table is shared with the input.
        logits = self.embedding.logits(hidden, batch.vocabulary.size)
        with mt.variable_scope("masked_lm"):
            return logits + bias(logits.shape["vocab"])

    def _corrupt(self, tokens: Tokens, batch: Batch) -> tuple[Tensor, Tensor]:
        """The ids to encode, and a one-hot map from `length` to the `masked` slots to predict.

        A row's chosen tokens fill its slots in order. Of those tokens, 80% become the mask, 10% a
        random token, and 10% stay.
        """
        vocabulary, shape = batch.vocabulary, tokens.ids.shape  # [batch, length]
        if vocabulary.mask is None:
            raise mt.UserError("MaskedLM needs a vocabulary with a [MASK] token")
        chosen = tokens.real & (mt.random_uniform(shape) < self.mask_rate)
        for special in (vocabulary.bos, vocabulary.eos):
            if special is not None:
                chosen &= mt.not_equal(tokens.ids, special)
        slot = mt.cumsum(mt.cast(chosen, "int32"), tokens.length, exclusive=True)
        masked = Dimension("masked", self._slot_count())
        chosen &= slot < masked.size

        draw = mt.random_uniform(shape)
        random_ids = mt.random_uniform(shape, 0, vocabulary.size, "int32")
        becomes_mask = draw < 0.8
        random_or_same = mt.where(draw < 0.9, random_ids, tokens.ids)
        replacements = mt.where(becomes_mask, vocabulary.mask, random_or_same)
        corrupted = mt.where(chosen, replacements, tokens.ids)
        return corrupted, mt.one_hot(slot, masked, bool) & chosen

    def _slot_count(self) -> int:
        """The most tokens of a row that can be chosen.

        It is three standard deviations above the mean, so that few rows have to mask less.
        """
        length = self.length("targets").size
        mean = self.mask_rate * length
        stddev = math.sqrt(mean * (1 - self.mask_rate))
        return min(length, math.ceil(mean + 3 * stddev))


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Classifier(TextModel):
    """BERT's fine-tuning: gives the text or the pair of texts in `inputs` a label or a score.

    Args:
        transformer: The encoder.
        lengths: The sequence length of `inputs`.
        embedding: The table of the tokens' vectors.
        z_loss: The weight of a loss on the square of the softmax's log-normaliser.
        label_smoothing: The share of each label that is spread over all the classes.
        labels: The classes' names. `predict` gives an index into these. With None the model
            predicts a number, and its loss is the squared error.
        examples_per_row: The most texts that are packed into one row.
        pooler_activation: DistilBERT's is `relu`.
        types_pairs: Whether a pair's second text has a token type of its own. RoBERTa's has not.
    """

    labels: Annotated[Sequence[str | int], Field(min_length=2)] | None
    examples_per_row: PositiveInt = adjustable(16)
    pooler_activation: Literal["tanh", "relu"] = "tanh"
    types_pairs: bool = True

    def __post_init__(self) -> None:
        if not self.labels and (self.z_loss or self.label_smoothing):
            raise mt.UserError("Z_LOSS and LABEL_SMOOTHING are for classes, and LABELS is None")

    def features(self) -> Features:
        examples = Dimension("examples", self.examples_per_row)
        if self.labels:
            label = TokenFeature(examples, limit=len(self.labels))
        else:
            label = TokenFeature(examples, dtype="float32")
        return {
            "inputs": TokenFeature(self.length("inputs"), has_pairs=self._has_types),
            "label": label,
        }

    def loss(self, batch: Batch) -> None:
        labels = batch.tokens("label")  # [batch, examples]
        logits = self.head(batch, labels.segments)  # [batch, examples, classes]
        if not self.labels:
            errors = mt.reduce_sum(logits, "classes") - labels.ids
            mt.add_loss("squared_error", mt.square(errors), labels.real)
            return
        terms = self.cross_entropy(logits, labels.ids, len(self.labels), batch.training)
        add_losses(terms, weights=labels.real)
        mt.summary("accuracy", mt.equal(mt.argmax(logits, "classes"), labels.ids), labels.real)

    def predict(self, batch: Batch) -> Tensor:
        """The likeliest class of each row's one example, or its score: `[batch]`."""
        logits = self.logits(batch)
        return mt.argmax(logits, "classes") if self.labels else mt.reduce_sum(logits, "classes")

    def score(self, batch: Batch) -> Tensor:
        if not self.labels:
            raise mt.UserError("a predicted number has no likelihood; use --mode=predict")
        logits = self.logits(batch)
        label = mt.gather(batch["label"], mt.constant(0), "examples")
        return -layers.softmax_cross_entropy_with_logits(logits, label, "classes")

    def head(self, batch: Batch, segments: Tensor) -> Tensor:
        """The logits of the examples with these segment ids: `segments.shape + classes`."""
        tokens, transformer = batch.tokens("inputs"), self.transformer
        types = {"is_second": batch["inputs_is_second"]} if self._has_types else {}
        hidden = self.encode(tokens, batch, **types)
        activation = mt.tanh if self.pooler_activation == "tanh" else mt.relu
        pooled = pooled_output(transformer, hidden, tokens, segments, activation)
        pooled = mt.dropout(pooled, batch.training, rate=transformer.dropout_rate)
        classes = Dimension("classes", len(self.labels) if self.labels else 1)
        return mt.cast(transformer.dense(pooled, classes, "classifier"), "float32")

    @property
    def _has_types(self) -> bool:
        return self.types_pairs and (self.transformer.token_types or 0) > 1

    def logits(self, batch: Batch) -> Tensor:
        return self.head(batch, segments=mt.ones(batch.dim, "int32"))


def pooled_output(
    transformer: Transformer,
    hidden: Tensor,
    tokens: Tokens,
    segments: Tensor,
    activation: Callable[[Tensor], Tensor] = mt.tanh,
) -> Tensor:
    """BERT's pooler: a vector for each example in `segments`, from its first token's state."""
    in_example = mt.equal(segments, tokens.segments)  # segments.shape + length
    is_first = in_example & mt.equal(tokens.positions, 0) & tokens.real
    states = mt.einsum([mt.cast(is_first, hidden.dtype), hidden], reduced_dims=tokens.length)
    return activation(transformer.dense(states, transformer.model_dim, "pooler"))
