"""Choosing tokens one at a time: greedily, by sampling, or by beam search."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import gin
import jax
from pydantic import Field, NonNegativeFloat, PositiveInt

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.features import NO_TOKEN

_IMPOSSIBLE = -1e30


class Decoder(NamedTuple):
    """A model, as far as a search needs it."""

    # From each row's latest token, the number chosen so far and a state, to logits and a state.
    step: Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
    first: Tensor
    state: Any
    stops: tuple[int, ...]  # The tokens that end a row.

    def is_stop(self, token: Tensor) -> Tensor:
        return functools.reduce(operator.or_, (mt.equal(token, i) for i in self.stops), token < 0)


@gin.register
@dataclasses.dataclass(frozen=True)
class Decoding:
    """Greedy, unless there is a temperature or more than one beam.

    Args:
        max_length: The most new tokens.
        top_k: Samples only from this many of the likeliest tokens.
        top_p: Samples only from the fewest tokens that have this much probability between them.
        length_penalty: Beams are ranked by log-likelihood over length to this power.
    """

    max_length: PositiveInt = 32
    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    beam_size: PositiveInt = 1
    length_penalty: Annotated[float, Field(ge=-8, le=8)] = 1.0  # A higher power overflows float32.

    def __post_init__(self) -> None:
        if self.temperature and self.beam_size > 1:
            raise UserError("beam search does not sample; set BEAM_SIZE = 1 or TEMPERATURE = 0")
        if not self.temperature and (self.top_k or self.top_p):
            raise UserError("TOP_K and TOP_P act only on sampling; set TEMPERATURE above 0")

    def __call__(self, decoder: Decoder) -> Tensor:
        """`[batch, new_length]` tokens, with `NO_TOKEN` after a row's end."""
        blank = mt.constant(
            NO_TOKEN, decoder.first.shape + Dimension("new_length", self.max_length)
        )
        return self._extend(decoder, blank) if self.beam_size == 1 else self._search(decoder, blank)

    def _extend(self, decoder: Decoder, blank: Tensor) -> Tensor:
        def unfinished(count: Tensor, ended: Tensor, *_: Any) -> Tensor:
            return (count < self.max_length) & ~mt.reduce_all(ended)

        def advance(count: Tensor, ended: Tensor, token: Tensor, tokens: Tensor, state: Any) -> Any:
            logits, state = decoder.step(token, count, state)
            token = self._choose(logits)
            tokens = _written(tokens, mt.where(ended, NO_TOKEN, token), count)
            return count + 1, ended | decoder.is_stop(token), token, tokens, state

        ended = mt.zeros(decoder.first.shape, bool)
        start = [mt.constant(0), ended, decoder.first, blank, decoder.state]
        return mt.while_loop(unfinished, advance, start)[3]

    def _choose(self, logits: Tensor) -> Tensor:
        if not self.temperature:
            return mt.argmax(logits, "vocab")
        logits /= self.temperature
        if self.top_k or self.top_p:
            logits = mt.where(logits >= self._threshold(logits), logits, _IMPOSSIBLE)
        gumbel = -mt.log(-mt.log(mt.random_uniform(logits.shape, minval=1e-20)))
        return mt.argmax(logits + gumbel, "vocab")

    def _threshold(self, logits: Tensor) -> Tensor:
        """The least logit that top-k and then top-p keep."""
        size = logits.shape["vocab"].size
        rank = Dimension("rank", min(self.top_k or size, size))
        best, _ = mt.top_k(mt.anonymize(logits, "vocab"), "_vocab", rank)
        mass_before = mt.cumsum(mt.softmax(best, rank), rank, exclusive=True)
        return mt.reduce_min(mt.where(mass_before < (self.top_p or 2), best, -_IMPOSSIBLE), rank)

    def _search(self, decoder: Decoder, blank: Tensor) -> Tensor:
        beam = Dimension("beam", self.beam_size)
        # Enough that a full beam is left after every stop token has ended every beam.
        candidate = Dimension("candidate", beam.size * (1 + len(decoder.stops)))

        def widened(x: Tensor) -> Tensor:
            return mt.broadcast(x, x.shape.replace("batch", x.shape["batch"], beam))

        def advance(count: Tensor, is_open: Tensor, live: _Live, ended: _Ended) -> Any:
            logits, state = decoder.step(live.token, count, live.state)
            totals = mt.anonymize(live.scores + mt.log_softmax(logits, "vocab"), "vocab")
            vocab = totals.shape["_vocab"]
            flat = mt.replace_dimensions(totals, [beam, vocab], {"pair": beam.size * vocab.size})
            scores, pairs = mt.top_k(flat, "pair", candidate)
            parents, token = pairs // vocab.size, pairs % vocab.size
            tokens = _written(mt.gather(live.tokens, parents, beam), token, count)
            length_norm = mt.cast(count + 1, "float32") ** self.length_penalty

            stops = decoder.is_stop(token) | mt.equal(count + 1, self.max_length)
            # A closed row takes no more results, so that its batch-mates cannot change it.
            counts = stops & (mt.range(candidate) < beam.size) & is_open
            ended = ended.joined_by(mt.where(counts, scores / length_norm, _IMPOSSIBLE), tokens)

            scores, kept = mt.top_k(mt.where(stops, _IMPOSSIBLE, scores), candidate, beam)
            parents, token, tokens = (
                mt.gather(x, kept, candidate) for x in (parents, token, tokens)
            )
            state = jax.tree.map(lambda x: mt.gather(x, parents, beam), state)
            is_open &= mt.reduce_max(scores, beam) / length_norm > mt.reduce_min(ended.scores, beam)
            return count + 1, is_open, _Live(scores, token, tokens, state), ended

        rows = decoder.first.shape
        only_the_first = mt.broadcast(mt.where(mt.range(beam) > 0, _IMPOSSIBLE, 0.0), rows + beam)
        live = _Live(only_the_first, *jax.tree.map(widened, (decoder.first, blank, decoder.state)))
        ended = _Ended(mt.constant(_IMPOSSIBLE, rows + beam), blank)
        return mt.while_loop(
            lambda count, is_open, *_: (count < self.max_length) & mt.reduce_any(is_open),
            advance,
            [mt.constant(0), mt.ones(rows, bool), live, ended],
        )[3].best


class _Live(NamedTuple):
    scores: Tensor
    token: Tensor
    tokens: Tensor
    state: Any


class _Ended(NamedTuple):
    """The scores of a beam's worth of the best ended sequences, and the tokens of the very best."""

    scores: Tensor
    best: Tensor

    def joined_by(self, scores: Tensor, tokens: Tensor) -> "_Ended":
        improves = mt.reduce_max(scores, "candidate") > mt.reduce_max(self.scores, "beam")
        best = mt.where(
            improves, mt.gather(tokens, mt.argmax(scores, "candidate"), "candidate"), self.best
        )
        every = mt.concat(
            [mt.rename_dimension(self.scores, "beam", "candidate"), scores], "candidate"
        )
        return _Ended(mt.top_k(every, "candidate", self.scores.shape["beam"])[0], best)


def _written(tokens: Tensor, token: Tensor, index: Tensor) -> Tensor:
    here = mt.equal(mt.range(tokens.shape["new_length"]), index)
    return mt.transpose(mt.where(here, token, tokens), tokens.shape)
