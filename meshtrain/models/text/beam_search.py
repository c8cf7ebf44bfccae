"""Beam search, which ranks its results as transformers does.

Each row has `beam` live sequences. One step of the search:

1. Continues every live sequence by every token, and keeps the likeliest as candidates.
2. Moves each candidate that stops, if it is among the `beam` likeliest, to the finished
   sequences. These are ranked by log-likelihood over length to the power `length_penalty`.
3. Keeps the `beam` likeliest candidates that do not stop as the next live sequences.

A row closes once its best live sequence, if it stopped now, would beat none of its `beam` best
finished ones. The search ends when every row has closed.
"""

from typing import Any, NamedTuple

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.models.text.stepping import IMPOSSIBLE, Decoder, write_token


class _Live(NamedTuple):
    """The sequences that the next step continues."""

    scores: Tensor  # [batch, beam]: log-likelihoods.
    token: Tensor  # [batch, beam]: the latest one.
    tokens: Tensor  # [batch, beam, new_length]
    state: Any  # The decoder's, with `beam` after `batch` in each tensor.


class _Candidates(NamedTuple):
    """The likeliest ways to add one token to a live sequence, best first."""

    scores: Tensor  # [batch, candidate]: log-likelihoods.
    parents: Tensor  # [batch, candidate]: the index in `beam` of the sequence that it continues.
    token: Tensor  # [batch, candidate]: the added one.
    tokens: Tensor  # [batch, candidate, new_length]


class _Finished(NamedTuple):
    """The best sequences that have stopped. Only the very best one's tokens are needed."""

    scores: Tensor  # [batch, beam]: after the length penalty.
    best: Tensor  # [batch, new_length]


def beam_search(decoder: Decoder, blank: Tensor, beam_size: int, length_penalty: float) -> Tensor:
    """Each row's best finished sequence, written over `blank`, which is `[batch, new_length]`."""
    max_length = blank.shape["new_length"].size
    beam = Dimension("beam", beam_size)
    # Enough that a full beam is left even if every beam is continued by every stop token.
    candidate = Dimension("candidate", beam.size * (1 + len(decoder.stops)))

    def is_unfinished(count: Tensor, is_open: Tensor, *_: Any) -> Tensor:
        return (count < max_length) & mt.reduce_any(is_open)

    # `count` is the number of tokens chosen so far, and `is_open` is [batch].
    def advance(count: Tensor, is_open: Tensor, live: _Live, finished: _Finished) -> Any:
        logits, state = decoder.step(live.token, count, live.state)  # [batch, beam, vocab]
        candidates = _candidates(live, logits, count, candidate)
        length_norm = mt.cast(count + 1, "float32") ** length_penalty

        # These are [batch, candidate].
        stops = decoder.is_stop(candidates.token) | mt.equal(count + 1, max_length)
        # A closed row takes no more results, so that the other rows cannot change its answer.
        finishes = stops & (mt.range(candidate) < beam.size) & is_open
        final_scores = mt.where(finishes, candidates.scores / length_norm, IMPOSSIBLE)
        finished = _add_finished(finished, final_scores, candidates.tokens)

        live = _next_live(candidates, stops, state, beam)
        best_live = mt.reduce_max(live.scores, beam) / length_norm
        is_open &= best_live > mt.reduce_min(finished.scores, beam)
        return count + 1, is_open, live, finished

    rows = decoder.first.shape
    live = _first_live(decoder, blank, beam)
    finished = _Finished(mt.constant(IMPOSSIBLE, rows + beam), blank)
    start = [mt.constant(0), mt.ones(rows, bool), live, finished]
    _, _, _, finished = mt.while_loop(is_unfinished, advance, start)
    return finished.best


def _first_live(decoder: Decoder, blank: Tensor, beam: Dimension) -> _Live:
    """Every beam starts as a copy of the prompt. Only the first counts, or all would stay alike."""

    def for_each_beam(x: Tensor) -> Tensor:
        return mt.broadcast(x, x.shape.replace("batch", x.shape["batch"], beam))

    scores = mt.where(mt.range(beam) > 0, IMPOSSIBLE, 0.0)
    return _Live(
        scores=mt.broadcast(scores, decoder.first.shape + beam),
        token=for_each_beam(decoder.first),
        tokens=for_each_beam(blank),
        state=jax.tree.map(for_each_beam, decoder.state),
    )


def _candidates(live: _Live, logits: Tensor, count: Tensor, candidate: Dimension) -> _Candidates:
    """The likeliest of all pairs of a live sequence and a next token."""
    # Sorting needs the whole vocabulary, which no layout rule splits as `_vocab`.
    totals = mt.anonymize(live.scores + mt.log_softmax(logits, "vocab"), "vocab")
    beam, vocab = totals.shape["beam"], totals.shape["_vocab"]
    by_pair = mt.replace_dimensions(totals, [beam, vocab], {"pair": beam.size * vocab.size})
    scores, pairs = mt.top_k(by_pair, "pair", candidate)  # [batch, candidate]
    parents, token = pairs // vocab.size, pairs % vocab.size
    tokens = write_token(mt.gather(live.tokens, parents, beam), token, count)
    return _Candidates(scores, parents, token, tokens)


def _add_finished(finished: _Finished, scores: Tensor, tokens: Tensor) -> _Finished:
    """Merges in the candidates' `tokens`. The `scores` of those that go on are impossible."""
    improves = mt.reduce_max(scores, "candidate") > mt.reduce_max(finished.scores, "beam")
    best_candidate = mt.gather(tokens, mt.argmax(scores, "candidate"), "candidate")
    best = mt.where(improves, best_candidate, finished.best)  # [batch, new_length]

    earlier_scores = mt.rename_dimension(finished.scores, "beam", "candidate")
    all_scores = mt.concat([earlier_scores, scores], "candidate")
    best_scores, _ = mt.top_k(all_scores, "candidate", finished.scores.shape["beam"])
    return _Finished(best_scores, best)


def _next_live(candidates: _Candidates, stops: Tensor, state: Any, beam: Dimension) -> _Live:
    """The likeliest candidates that do not stop, each with a copy of its parent's state."""
    scores, kept = mt.top_k(mt.where(stops, IMPOSSIBLE, candidates.scores), "candidate", beam)
    parents = mt.gather(candidates.parents, kept, "candidate")  # [batch, beam]
    return _Live(
        scores=scores,
        token=mt.gather(candidates.token, kept, "candidate"),
        tokens=mt.gather(candidates.tokens, kept, "candidate"),
        state=jax.tree.map(lambda x: mt.gather(x, parents, beam), state),
    )
