"""Models that write text: the decoder alone (GPT, Llama) and the encoder-decoder (T5)."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Self

import gin
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, TokenFeature, UserError
from meshtrain.language.features import Features
from meshtrain.layers.chunks import add_losses_in_chunks, in_chunks
from meshtrain.models.interface import Batch, Tokens, adjustable
from meshtrain.models.text.decoding import Decoding
from meshtrain.models.text.stepping import Decoder
from meshtrain.models.text.text_model import TextModel
from meshtrain.models.transformer.kv_cache import CACHE_LENGTH, Cache, KeysAndValues, write_entry
from meshtrain.models.transformer.layer import Memory
from meshtrain.models.transformer.stack import Transformer

_STEP = Dimension("step", 1)  # The sequence length of a decoding step.
_MAX_LOGITS_PER_ROW = 2**24  # More than this are computed in chunks.
_MAX_CHUNKS = 8  # Each chunk reads the output table, and adds to its gradient.
_MAX_LOG_PERPLEXITY = 700  # `math.exp` overflows a little above this.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerativeModel(TextModel):
    """A model that is trained on each next token, and predicts by decoding with a KV cache."""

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
        losses, chunk = functools.partial(self._token_losses, batch), self._loss_chunk(batch)
        add_losses_in_chunks(losses, [hidden, labels], is_counted, chunk)

    def score(self, batch: Batch) -> Tensor:
        hidden, labels, is_counted = self.teacher_forced(batch)
        losses, chunk = functools.partial(self._token_losses, batch), self._loss_chunk(batch)
        terms = in_chunks(losses, [hidden, labels], chunk)
        return -mt.reduce_sum(mt.where(is_counted, terms["cross_entropy"], 0), "length")

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], _MAX_LOG_PERPLEXITY))}

    def decode(
        self, tokens: Tokens, batch: Batch, memory: Memory | None, cache: Cache | None = None
    ) -> tuple[Tensor, KeysAndValues]:
        """Runs the decoder: the hidden states of `tokens`, and their keys and values."""
        x = self.embed(tokens.ids, batch)
        with mt.variable_scope("decoder"):
            return self.decoder(
                x, tokens, training=batch.training, causal=True, memory=memory, cache=cache
            )

    def generate(self, prompt: Tokens, batch: Batch, memory: Memory | None = None) -> Tensor:
        """Continues prompts that end at the end of their rows: `[batch, new_length]`."""
        return self.decoding(self._prefilled(prompt, batch, memory)[1])

    def logits_with_and_without_the_cache(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Those after each row's last token of `targets`, which must fill the row.

        They differ if a part mixes tokens other than by attention, as a step sees only one.
        """
        prompt = batch.tokens("targets")
        hidden, decoder = self._prefilled(prompt, batch, self._memory(batch))
        cached, _ = decoder.step(decoder.first, mt.constant(0), decoder.state)
        last = mt.gather(hidden, mt.constant(prompt.length.size - 1), prompt.length)
        return cached, self.head(last, batch)

    def _memory(self, batch: Batch) -> Memory | None:
        """What the decoder's cross-attention reads, if it has any."""
        return None

    def _prefilled(
        self, prompt: Tokens, batch: Batch, memory: Memory | None
    ) -> tuple[Tensor, Decoder]:
        """The prompts' hidden states, and the decoder that goes on from them.

        One forward pass over the prompts fills the KV cache (the prefill). Each step then reads
        one token. The first step reads the prompt's last token again, so that all steps are alike:

            cache_length   0    1    2    3    4    5      a prompt of 3, and max_length = 3
            token          pad  p0   p1   p2   t0   t1
            segments       0    1    1    1    1    1
            read by step                  0    1    2      which choose t0, t1 and t2
        """
        last_index = prompt.length.size - 1
        prompt_hidden, prefill = self.decode(prompt, batch, memory)
        last_token = mt.gather(prompt.ids, mt.constant(last_index), prompt.length)  # [batch]
        last_position = mt.gather(prompt.positions, mt.constant(last_index), prompt.length)

        total = last_index + self.decoding.new_tokens  # The last new token is never read.
        is_padding = mt.rename_dimension(1 - prompt.segments, prompt.length, CACHE_LENGTH)
        segments = 1 - mt.pad(is_padding, [0, total - prompt.length.size], CACHE_LENGTH)
        # Self-attention's entries grow, so they are the loop's state. The encoder's do not change.
        first_state = self.decoder.first_cache(prefill, prompt.length, total)

        def step(
            token: Tensor, count: Tensor, state: KeysAndValues
        ) -> tuple[Tensor, KeysAndValues]:
            position = last_position + count
            ids = mt.broadcast(token, token.shape + _STEP)  # [batch, step]
            positions = mt.broadcast(position, position.shape + _STEP)
            cache = Cache(prefill | state, segments, offset=last_index + count)
            tokens = Tokens(ids, mt.ones_like(positions), positions)
            hidden, new_entries = self.decode(tokens, batch, memory, cache)
            state = {
                scope: write_entry(entry, new_entries[scope], cache.offset)
                for scope, entry in state.items()
            }
            return self.head(mt.reshape(hidden, hidden.shape - _STEP), batch), state

        return prompt_hidden, Decoder(step, last_token, first_state, batch.vocabulary.stops)

    def _token_losses(self, batch: Batch, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each loss term, as `[batch, length]`."""
        logits = self.head(hidden, batch)
        return self.cross_entropy(logits, labels, batch.vocabulary.size, batch.training)

    def _loss_chunk(self, batch: Batch) -> Dimension:
        """The part of a row whose logits are in memory at one time."""
        targets = self.features()["targets"]
        assert isinstance(targets, TokenFeature)
        length = targets.length
        if self.loss_chunks and length.size % self.loss_chunks:
            raise UserError(f"LOSS_CHUNKS = {self.loss_chunks} must divide the row's {length}")
        chunks = self.loss_chunks or _default_chunks(length.size, batch.vocabulary.size)
        return Dimension(length.name, length.size // chunks)


def _default_chunks(length: int, vocab_size: int) -> int:
    """The least power of two that makes the chunks small enough, as far as it divides `length`."""
    needed = max(1, length * vocab_size / _MAX_LOGITS_PER_ROW)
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
        hidden, _ = self.decode(tokens, batch, memory=None)
        return hidden, labels, is_counted

    def predict(self, batch: Batch) -> Tensor:
        """The continuation of each row's prompt: `[batch, new_length]`."""
        return self.generate(_left_padded(batch.tokens("targets")), batch)

    @property
    def _row_size(self) -> int:
        return self.length("targets").size + self.lengths.get("inputs", 0)


def _inputs_then_targets(size: int) -> Features:
    """One feature, in which each example's `inputs` come before its `targets`."""
    return {"targets": TokenFeature(Dimension("length", size), prefix="inputs")}


def _left_padded(tokens: Tokens) -> Tokens:
    """Moves each row's padding from its end to its start."""
    padding = mt.reduce_sum(mt.cast(~tokens.real, "int32"), "length")  # [batch]
    # The place that each token comes from. A negative one gathers 0, which is padding.
    source = mt.broadcast(mt.range(tokens.length) - padding, tokens.ids.shape)
    return Tokens(*(mt.gather(x, source, "length") for x in tokens))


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
        hidden, _ = self.decode(targets._replace(ids=previous), batch, self._memory(batch))
        return hidden, targets.ids, targets.real

    def predict(self, batch: Batch) -> Tensor:
        """The tokens written for each row's `inputs`: `[batch, new_length]`."""
        self.decoder.check_length(self.decoding.new_tokens, "MAX_DECODE_LENGTH")
        zeros = mt.zeros([batch.dim, _STEP], "int32")
        start = Tokens(ids=zeros, segments=zeros + 1, positions=zeros)
        return self.generate(start, batch, self._memory(batch))

    def _memory(self, batch: Batch) -> Memory:
        """Runs the encoder on `inputs`."""
        inputs = batch.tokens("inputs")
        hidden = self.encode(inputs, batch)
        return Memory(
            hidden=mt.rename_dimension(hidden, "length", "memory_length"),
            segments=mt.rename_dimension(inputs.segments, "length", "memory_length"),
        )
