"""Models that write text: the decoder alone (GPT, Llama) and the encoder-decoder (T5)."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import gin
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, TokenFeature, UserError
from meshtrain.language.features import Features
from meshtrain.layers.chunks import in_chunks
from meshtrain.models.interface import Batch, Tokens, adjustable
from meshtrain.models.text.decoding import Decoder, Decoding
from meshtrain.models.text.text_model import TextModel, add_losses
from meshtrain.models.transformer.kv_cache import Cache, KeysAndValues, write_entry
from meshtrain.models.transformer.layer import Memory
from meshtrain.models.transformer.stack import Transformer

_STEP = Dimension("step", 1)
_LOGITS_A_ROW = 2**24  # More than this are computed in chunks.
_MOST_CHUNKS = 8  # Each one gathers the output table, if that is split at rest.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerativeModel(TextModel):
    decoding: Decoding = adjustable(Decoding())
    loss_chunks: PositiveInt | None = adjustable(None)

    @property
    def decoder(self) -> Transformer:
        return self.transformer

    @abc.abstractmethod
    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states, the tokens that they should predict, and which of those count."""

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.embedding.logits(hidden, batch.vocabulary.size)

    def loss(self, batch: Batch) -> None:
        add_losses(*self._token_losses(batch))

    def score(self, batch: Batch) -> Tensor:
        terms, counts = self._token_losses(batch)
        return -mt.reduce_sum(mt.where(counts, terms["cross_entropy"], 0), "length")

    def _token_losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        def losses(hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
            logits = self.logits(hidden, batch)
            return self.cross_entropy(logits, labels, batch.vocabulary.size, batch.training)

        hidden, labels, counts = self.teacher_forced(batch)
        return in_chunks(losses, [hidden, labels], self._chunk(batch.vocabulary.size)), counts

    def _chunk(self, vocab_size: int) -> Dimension:
        """The part of a row whose logits are held at one time."""
        length = self.features()["targets"].length  # type: ignore[union-attr]
        if self.loss_chunks and length.size % self.loss_chunks:
            raise UserError(f"LOSS_CHUNKS = {self.loss_chunks} must divide the row's {length}")
        wanted = 2 ** math.ceil(math.log2(max(1, length.size * vocab_size / _LOGITS_A_ROW)))
        chunks = self.loss_chunks or math.gcd(length.size, wanted, _MOST_CHUNKS)
        return Dimension(length.name, length.size // chunks)

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}

    def decode(
        self, tokens: Tokens, batch: Batch, memory: Memory | None, cache: Cache | None = None
    ) -> tuple[Tensor, KeysAndValues]:
        """The hidden states of `tokens`, and the keys and values made."""
        x = self.embed(tokens.ids, batch)
        with mt.variable_scope("decoder"):
            return self.decoder(
                x, tokens, training=batch.training, causal=True, memory=memory, cache=cache
            )

    def generate(self, prompt: Tokens, batch: Batch, memory: Memory | None = None) -> Tensor:
        """Continues prompts that end at the end of their rows."""
        last, added = prompt.length.size - 1, self.decoding.max_length - 1
        _, entries = self.decode(prompt, batch, memory)
        first, position = (
            mt.gather(x, mt.constant(last), prompt.length) for x in (prompt.ids, prompt.positions)
        )

        def with_room(x: Tensor, length: str) -> Tensor:
            return mt.pad(
                mt.rename_dimension(x, length, "cache_length"), [0, added], "cache_length"
            )

        segments = 1 - with_room(1 - prompt.segments, prompt.length.name)
        growing = {
            name: tuple(with_room(x, f"memory_{prompt.length.name}") for x in entry)
            for name, entry in entries.items()
            if "cross_attention" not in name
        }

        # The first step reads the prompt's last token again, so that all steps are alike.
        def step(token: Tensor, count: Tensor, state: Any) -> tuple[Tensor, Any]:
            ids, positions = (mt.broadcast(x, x.shape + _STEP) for x in (token, position + count))
            cache = Cache(entries | state, segments, last + count)
            hidden, new = self.decode(
                Tokens(ids, mt.ones_like(positions), positions), batch, memory, cache
            )
            state = {name: write_entry(state[name], new[name], cache.offset) for name in state}
            return self.logits(mt.reshape(hidden, hidden.shape - _STEP), batch), state

        return self.decoding(Decoder(step, first, growing, batch.vocabulary.stops))


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModel(GenerativeModel):
    """Predicts each token of `targets` from those before it, and from `inputs` if there are any.

    An example's first token has nothing before it, so it is given and not predicted.
    """

    def features(self) -> Features:
        return _joined_feature(self._row_size)

    def prompt_features(self) -> Features:
        decoder, added = self.decoder, self.decoding.max_length
        if decoder.positions != "learned":
            return self.features()
        decoder.check_length(added, "MAX_DECODE_LENGTH")
        return _joined_feature(min(self._row_size, decoder.max_positions - added + 1))

    @property
    def _row_size(self) -> int:
        return self.length("targets").size + self.lengths.get("inputs", 0)

    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        tokens = batch.tokens("targets")
        is_label = (tokens.positions > 0) & ~batch["targets_in_prefix"]
        labels, counts = (mt.shift(x, -1, "length", wrap=False) for x in (tokens.ids, is_label))
        return self.decode(tokens, batch, memory=None)[0], labels, counts

    def predict(self, batch: Batch) -> Tensor:
        tokens = batch.tokens("targets")
        gap = mt.reduce_sum(mt.cast(~tokens.real, "int32"), "length")
        source = mt.broadcast(mt.range(tokens.length) - gap, tokens.ids.shape)
        return self.generate(Tokens(*(mt.gather(x, source, "length") for x in tokens)), batch)


def _joined_feature(size: int) -> Features:
    return {"targets": TokenFeature(Dimension("length", size), prefix="inputs")}


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoder(GenerativeModel):
    """Writes `targets` after reading `inputs`. The decoder starts from the id 0."""

    num_decoder_layers: PositiveInt | None = None

    @property
    def decoder(self) -> Transformer:
        layer_count = self.num_decoder_layers or self.transformer.num_layers
        return dataclasses.replace(self.transformer, num_layers=layer_count)

    def features(self) -> Features:
        return {name: TokenFeature(self.length(name)) for name in ("inputs", "targets")}

    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        targets = batch.tokens("targets")
        previous = mt.where(
            targets.positions > 0, mt.shift(targets.ids, 1, "length", wrap=False), 0
        )
        hidden, _ = self.decode(targets._replace(ids=previous), batch, self._memory(batch))
        return hidden, targets.ids, targets.real

    def predict(self, batch: Batch) -> Tensor:
        self.decoder.check_length(self.decoding.max_length, "MAX_DECODE_LENGTH")
        zeros = mt.zeros([batch.dim, _STEP], "int32")
        return self.generate(Tokens(zeros, zeros + 1, zeros), batch, self._memory(batch))

    def _memory(self, batch: Batch) -> Memory:
        inputs = batch.tokens("inputs")
        parts = self.encode(inputs, batch), inputs.segments
        return Memory(*(mt.rename_dimension(x, "length", "memory_length") for x in parts))
