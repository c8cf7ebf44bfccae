"""How a model chooses the tokens that it writes: greedily, by sampling, or by beam search."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import gin
from pydantic import Field, NonNegativeFloat, PositiveInt

from meshtrain.language import UserError

_USUAL_LENGTH = 32


@gin.register
@dataclasses.dataclass(frozen=True)
class Decoding:
    """How a model chooses the tokens that it writes. It is greedy by default.

        Decoding(max_length=64, temperature=0.8, top_p=0.95)
        Decoding(max_length=64, beam_size=4)

    Args:
        max_length: The most new tokens. With None it is 32, until `with_room_for` raises it.
        temperature: Above 0, samples from the softmax of the logits divided by this.
        top_k: Samples only from this many of the likeliest tokens.
        top_p: Samples only from the fewest tokens that have this much probability between them.
        beam_size: Above 1, searches with this many beams.
        length_penalty: Beams are ranked by log-likelihood over length to this power.
        stop_strings: A text ends before the first of these that it writes.
        num_samples: The number of texts for each prompt. With several, a prediction is a list.
        cut_context: A context that is too long to predict from or to score loses its start.
    """

    max_length: PositiveInt | None = _USUAL_LENGTH
    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    beam_size: PositiveInt = 1
    length_penalty: Annotated[float, Field(ge=-8, le=8)] = 1.0  # A higher power overflows float32.
    stop_strings: Sequence[Annotated[str, Field(min_length=1)]] = ()
    num_samples: PositiveInt = 1
    cut_context: bool = False

    def __post_init__(self) -> None:
        if self.temperature and self.beam_size > 1:
            raise UserError("beam search does not sample; set BEAM_SIZE = 1 or TEMPERATURE = 0")
        if not self.temperature and (self.top_k or self.top_p):
            raise UserError("TOP_K and TOP_P act only on sampling; set TEMPERATURE above 0")
        if not self.temperature and self.num_samples > 1:
            raise UserError("NUM_SAMPLES would give one text many times; set TEMPERATURE above 0")

    @property
    def new_tokens(self) -> int:
        """The most new tokens."""
        return self.max_length or _USUAL_LENGTH

    def with_room_for(self, tokens: int) -> "Decoding":
        """The same with room for so many new tokens, unless `max_length` was chosen."""
        if self.max_length or tokens <= self.new_tokens:
            return self
        return dataclasses.replace(self, max_length=tokens)
