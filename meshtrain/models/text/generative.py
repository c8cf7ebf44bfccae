"""Models that write text: the decoder alone (GPT, Llama) and the encoder-decoder (T5)."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import gin
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, TokenFeature, UserError
from meshtrain.language.features import Features
from meshtrain.layers.chunks import add_losses_in_chunks, in_chunks
from meshtrain.models.interface import Batch, Tokens, adjustable
from meshtrain.models.text.decoding import Decoding
from meshtrain.models.text.heads import padded_vocab
from meshtrain.models.text.text_model import TextModel
from meshtrain.models.transformer.layer import Memory
from meshtrain.models.transformer.stack import Cache, Transformer

_STEP = Dimension("step", 1)  # The sequence length of a decoding step.
_MAX_LOGITS_PER_ROW = 2**24  # More than this are computed in chunks.
_COPIES_FOR_A_METHOD = 8  # About as many arrays of logits as a softmax of two models holds.
_MAX_CHUNKS = 8  # Each chunk reads the output table, and adds to its gradient.
_MAX_LOG_PERPLEXITY = 700  # `math.exp` overflows a little above this.


class TokenScores(NamedTuple):
    """Each is `[batch, length]`, for a row's predicted tokens."""

    log_probs: Tensor
    is_greedy: Tensor  # Whether the token is the likeliest.
    entropy: Tensor  # Of the distribution that it is predicted from. It has no gradient.
    segments: Tensor  # Its example's, or 0 where there is no token.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerativeModel(TextModel):
    """A model that is trained on each next token, and writes by a `prefill` and then `step`s."""

    decoding: Decoding = adjustable(Decoding())
    loss_chunks: PositiveInt | None = adjustable(None)

    @property
    def decoder(self) -> Transformer:
        """The causal stack."""
        return self.transformer

    @abc.abstractmethod
    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states, the tokens that they should predict, and which of those count.

        The first is `[batch, length, d_model]`, and the others are `[batch, length]`.
        """

    @abc.abstractmethod
    def prefill_ids(self, prompt: Mapping[str, Any]) -> dict[str, Sequence[int]]:
        """The ids of each feature that `prefill` reads. The model goes on from `targets`."""

    def with_room_for(self, tokens: int, longest_prompt: int) -> Self:
        """The model that may write so many tokens, unless `MAX_DECODE_LENGTH` was chosen."""
        if self.decoder.positions == "learned":
            tokens = min(tokens, self.decoder.max_positions - longest_prompt)
        return dataclasses.replace(self, decoding=self.decoding.with_room_for(tokens))

    def head(self, hidden: Tensor, batch: Batch) -> Tensor:
        """From `[..., d_model]` to float32 `[..., vocab]`."""
        return self.embedding.logits(hidden, batch.vocabulary.size)

    def logits(self, batch: Batch) -> Tensor:
        return self.head(self.teacher_forced(batch)[0], batch)

    def loss(self, batch: Batch) -> None:
        hidden, labels, is_counted = self.teacher_forced(batch)
        losses = functools.partial(self._token_losses, batch)
        chunk = self.loss_chunk(labels.shape["length"], batch)
        add_losses_in_chunks(losses, [hidden, labels], is_counted, chunk)

    def score(self, batch: Batch) -> Tensor:
        scores = self.token_scores(batch)
        return mt.reduce_sum(mt.where(scores.segments > 0, scores.log_probs, 0), "length")

    def token_scores(
        self, batch: Batch, most: int | None = None, temperature: float = 1.0
    ) -> TokenScores:
        """Only a chunk's logits are in memory at a time, in a backward pass too.

        Args:
            most: If no row predicts more tokens than this, the others' logits are spared.
            temperature: Divides the logits.
        """
        hidden, labels, is_counted = self.teacher_forced(batch)
        segments = mt.where(is_counted, batch["targets_segments"], 0)
        if most and most < labels.shape["length"].size:
            in_one_piece = mt.anonymize(mt.cast(is_counted, "int32"), "length")
            _, places = mt.top_k(in_one_piece, "_length", Dimension("_counted", most))
            hidden, labels, segments = (
                mt.rename_dimension(mt.gather(x, places, "length"), "_counted", "length")
                for x in (hidden, labels, segments)
            )

        def of_chunk(hidden: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            logits = self.head(hidden, batch) / temperature
            losses = layers.softmax_cross_entropy_with_logits(logits, labels, "vocab")
            log_probs = mt.log_softmax(mt.stop_gradient(logits), "vocab")
            entropy = -mt.reduce_sum(mt.exp(log_probs) * log_probs, "vocab")
            return -losses, mt.equal(mt.argmax(logits, "vocab"), labels), entropy

        chunk = self.loss_chunk(labels.shape["length"], batch, is_held_often=True)
        log_probs, is_greedy, entropy = in_chunks(of_chunk, [hidden, labels], chunk)
        return TokenScores(log_probs, is_greedy, entropy, segments)

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], _MAX_LOG_PERPLEXITY))}

    def decode(self, tokens: Tokens, batch: Batch, **options: Any) -> tuple[Tensor, Cache]:
        """Runs the decoder, whose further arguments `options` are."""
        x, vocab = self.embed(tokens.ids, batch), padded_vocab(batch.vocabulary.size)
        with mt.variable_scope("decoder"):
            return self.decoder(
                x, tokens, training=batch.training, causal=True, vocab=vocab, **options
            )

    def prefill(self, batch: Batch) -> tuple[Tensor, Cache]:
        """The `[batch, vocab]` logits after each row's prompt, and its cache."""
        prompt = batch.tokens("targets")
        hidden, cache = self.decode(prompt, batch, memory=self._memory(batch), prefills=True)
        last = mt.reduce_max(prompt.positions, prompt.length)
        return self.head(mt.gather(hidden, last, prompt.length), batch), cache

    def step(
        self, token: Tensor, position: Tensor, cache: Cache, batch: Batch
    ) -> tuple[Tensor, Cache]:
        """The logits and the cache after one more token. It and its position are `[batch]`."""
        ids, positions = (mt.broadcast(x, x.shape + _STEP) for x in (token, position))
        hidden, cache = self.decode(Tokens(ids, mt.ones_like(ids), positions), batch, cache=cache)
        return self.head(mt.reshape(hidden, hidden.shape - _STEP), batch), cache

    def loss_chunk(self, length: Dimension, batch: Batch, is_held_often: bool = False) -> Dimension:
        """The part of a row whose logits are in memory at one time.

        Args:
            is_held_often: Whether several arrays of that size are.
        """
        if batch.training and self.loss_chunks and length.size % self.loss_chunks:
            raise UserError(f"LOSS_CHUNKS = {self.loss_chunks} must divide the row's {length}")
        logits = batch.vocabulary.size * (_COPIES_FOR_A_METHOD if is_held_often else 1)
        chunks = self.loss_chunks or _default_chunks(length.size, logits)
        return Dimension(length.name, length.size // math.gcd(length.size, chunks))

    def _memory(self, batch: Batch) -> Memory | None:
        """What the decoder's cross-attention reads, if it has any."""
        return None

    def _token_losses(self, batch: Batch, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each loss term, as `[batch, length]`."""
        logits = self.head(hidden, batch)
        return self.cross_entropy(logits, labels, batch.vocabulary.size, batch.training)


def _default_chunks(length: int, logits_a_token: int) -> int:
    """The least power of two that makes the chunks small enough, as far as it divides `length`."""
    needed = max(1, length * logits_a_token / _MAX_LOGITS_PER_ROW)
    power_of_two = 2 ** math.ceil(math.log2(needed))
    return math.gcd(length, min(power_of_two, _MAX_CHUNKS))


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModel(GenerativeModel):
    """Predicts each token of `targets` from those before it, and from `inputs` if there are any.

    An example's first token has nothing before it, so it is given and not predicted.

    Args:
        transformer: The decoder.
        lengths: The sequence length of `targets`. A row is longer by that of `inputs`, if given.
        embedding: The vocabulary head.
        z_loss: The weight of a loss on the square of the softmax's log-normaliser.
        label_smoothing: The share of each label that is spread over the whole vocabulary.
        decoding: How `predict` chooses tokens.
        loss_chunks: The loss takes a row's logits in this many parts. By default it goes by size.
    """

    def features(self) -> Features:
        return _inputs_then_targets(self._row_size)

    def prompt_features(self) -> Features:
        """With learned positions, a prompt must leave enough of them for the new tokens."""
        if self.decoder.positions != "learned":
            return self.features()
        self.decoder.check_length(self.decoding.new_tokens, "MAX_DECODE_LENGTH")
        # The last new token is never read, so it needs no position.
        longest_prompt = self.decoder.max_positions - (self.decoding.new_tokens - 1)
        return _inputs_then_targets(min(self._row_size, longest_prompt))

    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        tokens = batch.tokens("targets")
        is_label = (tokens.positions > 0) & ~batch["targets_in_prefix"]
        # Each hidden state predicts the token after its own.
        labels = mt.shift(tokens.ids, -1, "length", wrap=False)
        is_counted = mt.shift(is_label, -1, "length", wrap=False)
        hidden, _ = self.decode(tokens, batch)
        return hidden, labels, is_counted

    def prefill_ids(self, prompt: Mapping[str, Any]) -> dict[str, Sequence[int]]:
        return {"targets": [*prompt.get("inputs", ()), *prompt.get("targets", ())]}

    @property
    def _row_size(self) -> int:
        return self.length("targets").size + self.lengths.get("inputs", 0)


def _inputs_then_targets(size: int) -> Features:
    """One feature, in which each example's `inputs` come before its `targets`."""
    return {"targets": TokenFeature(Dimension("length", size), prefix="inputs")}


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoder(GenerativeModel):
    """Writes `targets` after reading `inputs`, as T5 does. The decoder starts from the id 0.

    Args:
        transformer: The encoder. The decoder has the same settings, and weights of its own.
        lengths: The sequence lengths of `inputs` and `targets`.
        embedding: The vocabulary head, which the two stacks share.
        z_loss: The weight of a loss on the square of the softmax's log-normaliser.
        label_smoothing: The share of each label that is spread over the whole vocabulary.
        decoding: How `predict` chooses tokens.
        loss_chunks: The loss takes a row's logits in this many parts. By default it goes by size.
        num_decoder_layers: By default, as many as the encoder has.
    """

    num_decoder_layers: PositiveInt | None = None

    @property
    def decoder(self) -> Transformer:
        num_layers = self.num_decoder_layers or self.transformer.num_layers
        return dataclasses.replace(self.transformer, num_layers=num_layers)

    def features(self) -> Features:
        return {name: TokenFeature(self.length(name)) for name in ("inputs", "targets")}

    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        targets = batch.tokens("targets")
        has_previous = targets.positions > 0
        previous = mt.where(has_previous, mt.shift(targets.ids, 1, "length", wrap=False), 0)
        hidden, _ = self.decode(targets._replace(ids=previous), batch, memory=self._memory(batch))
        return hidden, targets.ids, targets.real

    def prompt_features(self) -> Features:
        self.decoder.check_length(self.decoding.new_tokens, "MAX_DECODE_LENGTH")
        return self.features()

    def prefill_ids(self, prompt: Mapping[str, Any]) -> dict[str, Sequence[int]]:
        return {"inputs": prompt["inputs"], "targets": [0]}

    def _memory(self, batch: Batch) -> Memory:
        """Runs the encoder on `inputs`."""
        inputs = batch.tokens("inputs")
        hidden = self.encode(inputs, batch)
        return Memory(
            hidden=mt.rename_dimension(hidden, "length", "memory_length"),
            segments=mt.rename_dimension(inputs.segments, "length", "memory_length"),
        )
