"""Vocabulary heads: from ids to vectors, and from hidden states back to logits."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Annotated

import gin
import jax
from pydantic import Field, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.variables import Initializer
from meshtrain.layers.linear import bias
from meshtrain.models.interface import adjustable

VOCAB_MULTIPLE = 128
_PADDING_LOGIT = -1e30
_UNIT_NORMAL = jax.nn.initializers.normal(1.0)


def padded_vocab(size: int) -> Dimension:
    """The same on every mesh, so that checkpoints are too."""
    return Dimension("vocab", -(-size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)


class VocabularyHead(abc.ABC):
    """`size` is always that of the vocabulary before padding."""

    @abc.abstractmethod
    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor: ...

    @abc.abstractmethod
    def logits(self, hidden: Tensor, size: int) -> Tensor:
        """Float32, with the padded `vocab` in place of `d_model`. The padding has no chance."""


@gin.register
@dataclasses.dataclass(frozen=True)
class Embedding(VocabularyHead):
    """One table of vectors.

    Args:
        tied: The logits come from the same table, and not from one of their own.
        scale_hidden: Divides the hidden state by the root of its size first, as T5 1.0 does.
        init_stddev: By default, what gives the first logits a size of about 1.
    """

    tied: bool = True
    scale_hidden: bool = False
    init_stddev: PositiveFloat | None = adjustable(None)

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        initializer = self._initializer(d_model)
        return layers.embedding(ids, padded_vocab(size), d_model, initializer=initializer)

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        name = "embedding" if self.tied else "output_embedding"
        initializer = self._initializer(hidden.shape["d_model"])
        return _table_logits(
            _scaled(hidden) if self.scale_hidden else hidden, size, name, initializer
        )

    def _initializer(self, d_model: Dimension) -> Initializer:
        default = 1.0 if self.scale_hidden else d_model.size**-0.5
        return jax.nn.initializers.normal(self.init_stddev or default)


@gin.register
@dataclasses.dataclass(frozen=True)
class FactorizedEmbedding(VocabularyHead):
    """A narrow table times a projection, as in ALBERT (Lan et al., 2020)."""

    inner_size: PositiveInt = 128

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        return _embed_factored(ids, padded_vocab(size), self.inner_size, d_model)

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        return _masked(_factored_logits(hidden, padded_vocab(size), self.inner_size), size)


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
        parts = []
        for index, (start, cluster, inner) in enumerate(self._clusters(size)):
            with mt.variable_scope(f"cluster_{index}"):
                # An id outside the cluster gathers zeros.
                parts.append(_embed_factored(ids - start, cluster, inner, d_model))
        return sum(parts[1:], parts[0])

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        parts = []
        for index, (_, cluster, inner) in enumerate(self._clusters(size)):
            with mt.variable_scope(f"cluster_{index}"):
                parts.append(_factored_logits(hidden, cluster, inner))
        return _masked(_widened(mt.concat(parts, "cluster_vocab"), "cluster_vocab", size), size)

    def _clusters(self, size: int) -> list[tuple[int, Dimension, int | None]]:
        edges = [0, *self.cutoffs, size]
        if edges != sorted(set(edges)) or len(self.inner_sizes) != len(edges) - 1:
            raise UserError(
                f"AdaptiveEmbedding needs rising cutoffs below the vocabulary's size, {size}, and "
                f"one more inner size than cutoffs; it has {self.cutoffs} and {self.inner_sizes}"
            )
        return [
            (start, Dimension("cluster_vocab", end - start), inner)
            for start, end, inner in zip(edges, edges[1:], self.inner_sizes, strict=False)
        ]


@gin.register
@dataclasses.dataclass(frozen=True)
class MixtureOfSoftmaxes(VocabularyHead):
    """A weighted sum of several softmaxes (Yang et al., 2018). Its logits are log-probabilities."""

    num_softmaxes: PositiveInt = 4

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        return layers.embedding(ids, padded_vocab(size), d_model, initializer=_UNIT_NORMAL)

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        hidden, component = _scaled(hidden), Dimension("component", self.num_softmaxes)
        prior = layers.dense(hidden, component, use_bias=False, name="prior")
        contexts = layers.dense(
            hidden,
            [component, hidden.shape["d_model"]],
            use_bias=False,
            activation=mt.tanh,
            name="context",
        )
        log_prior = mt.log_softmax(mt.cast(prior, "float32"), component)
        each = mt.log_softmax(_table_logits(contexts, size), "vocab")
        return mt.reduce_logsumexp(each + log_prior, component)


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
        hidden, component = _scaled(hidden), Dimension("component", 4)
        new_dims = [component, hidden.shape["d_model"]]
        contexts = layers.dense(hidden, new_dims, activation=mt.tanh, name="context")
        a, b, c, d = mt.unstack(_table_logits(contexts, size), component)
        root, left, right = mt.unstack(mt.sigmoid(self._gates(hidden, size)), "gate")
        return root * (left * a + (1 - left) * b) + (1 - root) * (right * c + (1 - right) * d)

    def _gates(self, hidden: Tensor, size: int) -> Tensor:
        gate, inner = Dimension("gate", 3), Dimension("gate_embedding", self.gate_size)
        frequent = Dimension("frequent_vocab", max(1, int(self.frequent_fraction * size)))
        shared = layers.dense(hidden, gate, use_bias=False, name="shared_gates")
        queries = layers.dense(hidden, [gate, inner], activation=mt.tanh, name="gate_queries")
        with mt.variable_scope("token_gates"):
            vectors = mt.get_variable("embedding", [frequent, inner], input_dims=inner)
            own = mt.einsum([queries, vectors], reduced_dims=inner) + bias([frequent, gate])
        return mt.cast(_widened(own, frequent.name, size) + shared, "float32")


def _scaled(hidden: Tensor) -> Tensor:
    return hidden * hidden.shape["d_model"].size ** -0.5


def _masked(logits: Tensor, size: int) -> Tensor:
    vocab = logits.shape["vocab"]
    return (
        logits if vocab.size == size else mt.where(mt.range(vocab) < size, logits, _PADDING_LOGIT)
    )


def _widened(x: Tensor, name: str, size: int) -> Tensor:
    """`x`, whose dimension `name` holds the first ids, with zeros for the rest of `vocab`."""
    padding = padded_vocab(size).size - x.shape[name].size
    return mt.rename_dimension(mt.pad(x, [0, padding], name), name, "vocab")


def _table_logits(
    hidden: Tensor, size: int, name: str = "embedding", initializer: Initializer = _UNIT_NORMAL
) -> Tensor:
    table = mt.get_variable(name, [padded_vocab(size), hidden.shape["d_model"]], None, initializer)
    return _masked(mt.einsum([hidden, table], reduced_dims="d_model", dtype="float32"), size)


def _embed_factored(
    ids: Tensor, vocab: Dimension, inner_size: int | None, d_model: Dimension
) -> Tensor:
    inner = Dimension("inner_embedding", inner_size) if inner_size else d_model
    x = layers.embedding(ids, vocab, inner, initializer=_UNIT_NORMAL)
    if inner_size:
        x = mt.einsum([x, mt.get_variable("projection", [inner, d_model])], reduced_dims=inner)
    return x


def _factored_logits(hidden: Tensor, vocab: Dimension, inner_size: int | None) -> Tensor:
    hidden, d_model = _scaled(hidden), hidden.shape["d_model"]
    inner = Dimension("inner_embedding", inner_size) if inner_size else d_model
    if inner_size:
        projection = mt.get_variable("projection", [inner, d_model])
        hidden = mt.einsum([hidden, projection], reduced_dims=d_model)
    table = mt.get_variable("embedding", [vocab, inner], initializer=_UNIT_NORMAL)
    return mt.einsum([hidden, table], reduced_dims=inner, dtype="float32")
