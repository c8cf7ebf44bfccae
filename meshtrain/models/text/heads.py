"""Vocabulary heads: from ids to vectors, and from hidden states back to logits."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import gin
import jax
from pydantic import Field, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.graph import Initializer
from meshtrain.layers.linear import bias
from meshtrain.models.interface import adjustable

VOCAB_MULTIPLE = 128
_PADDING_LOGIT = -1e30
_UNIT_NORMAL = jax.nn.initializers.normal(1.0)


def padded_vocab(size: int) -> Dimension:
    """The dimension `vocab`, rounded up so that a mesh axis can divide it.

    It is the same on every mesh, so that checkpoints are too.
    """
    return Dimension("vocab", math.ceil(size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE)


class VocabularyHead(abc.ABC):
    """A text model's first and last layer. `size` is the vocabulary's size before padding."""

    @abc.abstractmethod
    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        """From `[batch, length]` to `[batch, length, d_model]`."""

    @abc.abstractmethod
    def logits(self, hidden: Tensor, size: int) -> Tensor:
        """From `[..., d_model]` to float32 `[..., vocab]`. Padding ids get a probability of 0."""


@gin.register
@dataclasses.dataclass(frozen=True)
class Embedding(VocabularyHead):
    """One table of vectors.

    Args:
        tied: The logits come from the same table, and not from one of their own.
        scale_hidden: Divides the hidden state by the root of its size first, as T5 1.0 does.
        init_stddev: By default, what gives the first logits a size of about 1.
        scale_input: Multiplies each token's vector by the root of its size, as Gemma does.
        logit_soft_cap: Bounds the logits smoothly, as `cap * tanh(logits / cap)`.
    """

    tied: bool = True
    scale_hidden: bool = False
    init_stddev: PositiveFloat | None = adjustable(None)
    scale_input: bool = False
    logit_soft_cap: PositiveFloat | None = None

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        initializer = self._initializer(d_model)
        x = layers.embedding(ids, padded_vocab(size), d_model, initializer=initializer)
        return x * d_model.size**0.5 if self.scale_input else x

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        name = "embedding" if self.tied else "output_embedding"
        initializer = self._initializer(hidden.shape["d_model"])
        if self.scale_hidden:
            hidden = _scale_down(hidden)
        logits = _table_logits(hidden, size, name, initializer)
        if cap := self.logit_soft_cap:
            return _mask_padding(cap * mt.tanh(logits / cap), size)
        return logits

    def _initializer(self, d_model: Dimension) -> Initializer:
        default = 1.0 if self.scale_hidden else d_model.size**-0.5
        return jax.nn.initializers.normal(self.init_stddev or default)


@gin.register
@dataclasses.dataclass(frozen=True)
class FactorizedEmbedding(VocabularyHead):
    """A narrow table times a projection, as in ALBERT (Lan et al., 2020).

    Args:
        inner_size: The size of the table's vectors, which are projected to `d_model`.
    """

    inner_size: PositiveInt = 128

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        return _factorized_embed(ids, padded_vocab(size), self.inner_size, d_model)

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        return _mask_padding(_factorized_logits(hidden, padded_vocab(size), self.inner_size), size)


class _Cluster(NamedTuple):
    """Consecutive ids that share a table."""

    first_id: int
    vocab: Dimension
    inner_size: int | None


@gin.register
@dataclasses.dataclass(frozen=True)
class AdaptiveEmbedding(VocabularyHead):
    """Narrower vectors for rarer tokens (Baevski and Auli, 2019). A layout leaves its tables whole.

    Args:
        cutoffs: The ids at which each cluster but the first starts.
        inner_sizes: Each cluster's vector size. None is `d_model`, with no projection.
    """

    cutoffs: Sequence[PositiveInt] = (256,)
    inner_sizes: Sequence[PositiveInt | None] = (None, 32)

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        parts = []  # Each is [batch, length, d_model], with zeros for the ids of other clusters.
        for index, cluster in enumerate(self._clusters(size)):
            with mt.variable_scope(f"cluster_{index}"):
                rows = ids - cluster.first_id
                parts.append(_factorized_embed(rows, cluster.vocab, cluster.inner_size, d_model))
        return sum(parts[1:], start=parts[0])

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        parts = []  # Each is [..., cluster_vocab].
        for index, cluster in enumerate(self._clusters(size)):
            with mt.variable_scope(f"cluster_{index}"):
                parts.append(_factorized_logits(hidden, cluster.vocab, cluster.inner_size))
        logits = _pad_to_vocab(mt.concat(parts, "cluster_vocab"), "cluster_vocab", size)
        return _mask_padding(logits, size)

    def _clusters(self, size: int) -> list[_Cluster]:
        starts, ends = [0, *self.cutoffs], [*self.cutoffs, size]
        is_rising = all(start < end for start, end in zip(starts, ends, strict=True))
        if not is_rising or len(self.inner_sizes) != len(starts):
            raise UserError(
                f"AdaptiveEmbedding needs rising cutoffs below the vocabulary's size, {size}, and "
                f"one more inner size than cutoffs; it has {self.cutoffs} and {self.inner_sizes}"
            )
        return [
            _Cluster(start, Dimension("cluster_vocab", end - start), inner_size)
            for start, end, inner_size in zip(starts, ends, self.inner_sizes, strict=True)
        ]


@gin.register
@dataclasses.dataclass(frozen=True)
class MixtureOfSoftmaxes(VocabularyHead):
    """A weighted sum of several softmaxes (Yang et al., 2018). Its logits are log-probabilities.

    Args:
        num_softmaxes: The number of components, which share one table.
    """

    num_softmaxes: PositiveInt = 4

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        return layers.embedding(ids, padded_vocab(size), d_model, initializer=_UNIT_NORMAL)

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        hidden = _scale_down(hidden)
        component = Dimension("component", self.num_softmaxes)
        prior = layers.dense(hidden, component, use_bias=False, name="prior")
        contexts = layers.dense(
            hidden,
            [component, hidden.shape["d_model"]],
            use_bias=False,
            activation=mt.tanh,
            name="context",
        )
        log_prior = mt.log_softmax(mt.cast(prior, "float32"), component)  # [..., component]
        logits = _table_logits(contexts, size)  # [..., component, vocab]
        return mt.reduce_logsumexp(mt.log_softmax(logits, "vocab") + log_prior, component)


@gin.register
@dataclasses.dataclass(frozen=True)
class Mixtape(VocabularyHead):
    """Mixes four sets of logits through a tree of three gates (Yang et al., 2019).

    Args:
        gate_size: The size of the vectors that give a frequent token gates of its own.
        frequent_fraction: The share of the ids, from 0 up, that are frequent.
    """

    gate_size: PositiveInt = 16
    frequent_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        return layers.embedding(ids, padded_vocab(size), d_model, initializer=_UNIT_NORMAL)

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        hidden = _scale_down(hidden)
        component = Dimension("component", 4)
        new_dims = [component, hidden.shape["d_model"]]
        contexts = layers.dense(hidden, new_dims, activation=mt.tanh, name="context")
        # The four sets of logits and the three gates are each [..., vocab].
        a, b, c, d = mt.unstack(_table_logits(contexts, size), component)
        root, left, right = mt.unstack(mt.sigmoid(self._gate_logits(hidden, size)), "gate")
        # `left` mixes a with b, `right` mixes c with d, and `root` mixes those two.
        return root * (left * a + (1 - left) * b) + (1 - root) * (right * c + (1 - right) * d)

    def _gate_logits(self, hidden: Tensor, size: int) -> Tensor:
        """`[..., gate, vocab]`: a term that all tokens share, plus one for each frequent token."""
        gate, inner = Dimension("gate", 3), Dimension("gate_embedding", self.gate_size)
        frequent = Dimension("frequent_vocab", max(1, int(self.frequent_fraction * size)))
        shared = layers.dense(hidden, gate, use_bias=False, name="shared_gates")  # [..., gate]
        queries = layers.dense(hidden, [gate, inner], activation=mt.tanh, name="gate_queries")
        with mt.variable_scope("token_gates"):
            vectors = mt.get_variable("embedding", [frequent, inner], input_dims=inner)
            by_token = mt.einsum([queries, vectors], reduced_dims=inner)  # [..., gate, frequent]
            by_token += bias([frequent, gate])
        return mt.cast(_pad_to_vocab(by_token, frequent.name, size) + shared, "float32")


def first_logits(logits: Tensor, size: int) -> Tensor:
    """Those of the first `size` ids, as if the vocabulary had no others."""
    return _mask_padding(mt.slice(logits, 0, padded_vocab(size).size, "vocab"), size)


def _scale_down(hidden: Tensor) -> Tensor:
    """Divides by the root of `d_model`, so that a unit normal table gives logits of about 1."""
    return hidden * hidden.shape["d_model"].size ** -0.5


def _mask_padding(logits: Tensor, size: int) -> Tensor:
    """Gives the ids from `size` up, which only pad `vocab`, a probability of 0."""
    vocab = logits.shape["vocab"]
    if vocab.size == size:
        return logits
    return mt.where(mt.range(vocab) < size, logits, _PADDING_LOGIT)


def _pad_to_vocab(x: Tensor, name: str, size: int) -> Tensor:
    """`x`, whose dimension `name` holds the first ids, with zeros for the rest of `vocab`."""
    padding = padded_vocab(size).size - x.shape[name].size
    return mt.rename_dimension(mt.pad(x, [0, padding], name), name, "vocab")


def _table_logits(
    hidden: Tensor, size: int, name: str = "embedding", initializer: Initializer = _UNIT_NORMAL
) -> Tensor:
    """The products of `hidden` with each row of a `[vocab, d_model]` table: `[..., vocab]`."""
    shape = [padded_vocab(size), hidden.shape["d_model"]]
    table = mt.get_variable(name, shape, initializer=initializer)
    return _mask_padding(mt.einsum([hidden, table], reduced_dims="d_model", dtype="float32"), size)


def _factorized_embed(
    ids: Tensor, vocab: Dimension, inner_size: int | None, d_model: Dimension
) -> Tensor:
    """Rows of a `[vocab, inner]` table, projected to `d_model` if there is an `inner_size`."""
    inner = Dimension("inner_embedding", inner_size) if inner_size else d_model
    x = layers.embedding(ids, vocab, inner, initializer=_UNIT_NORMAL)  # [..., inner]
    if inner_size:
        projection = mt.get_variable("projection", [inner, d_model])
        x = mt.einsum([x, projection], reduced_dims=inner)
    return x


def _factorized_logits(hidden: Tensor, vocab: Dimension, inner_size: int | None) -> Tensor:
    """`[..., vocab]`, by the variables of `_factorized_embed` in the other order."""
    hidden = _scale_down(hidden)
    d_model = hidden.shape["d_model"]
    inner = Dimension("inner_embedding", inner_size) if inner_size else d_model
    if inner_size:
        projection = mt.get_variable("projection", [inner, d_model])
        hidden = mt.einsum([hidden, projection], reduced_dims=d_model)  # [..., inner]
    table = mt.get_variable("embedding", [vocab, inner], initializer=_UNIT_NORMAL)
    return mt.einsum([hidden, table], reduced_dims=inner, dtype="float32")
