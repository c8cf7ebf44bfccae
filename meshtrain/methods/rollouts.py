"""Training on the model's own samples.

The data gives prompts. Before each step the engine samples from the weights that are being trained.
The samples are packed into as few rows as they need, and a microbatch of padding is not computed.
With 2 samples to a prompt, and `BATCH_SIZE = 4`:

    prompts    a b c          row 0    a b c | X $   d e | Z $       only completions are trained
               d e            row 1    d e | U V W X Y Z             this one was cut short
                              row 2    a b c | Y Z $
                              row 3
"""

import dataclasses
from typing import NamedTuple

from meshtrain.data.text.documents import Query
from meshtrain.language import Dimension, TokenFeature, UserError
from meshtrain.language.features import Features
from meshtrain.models import Decoding, LanguageModel, Model

PROMPT = "prompt"
_USUAL_COMPLETION = 512


class Completion(NamedTuple):
    """One sample."""

    prompt: Query
    ids: list[int]  # With the token that ended it.
    text: str  # With no special tokens.
    has_ended: bool  # If not, it was cut at the most tokens.


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """How a method's samples are drawn.

    Attributes:
        steps_per_batch: How many steps train on one batch of samples.
    """

    decoding: Decoding
    prompt_length: int
    steps_per_batch: int = 1

    @classmethod
    def of(cls, model: LanguageModel, steps_per_batch: int = 1) -> "Rollouts":
        """By the model's settings: `TASK_FEATURE_LENGTHS` bounds a prompt."""
        if model.decoding.beam_size > 1:
            raise UserError("this METHOD trains on samples, so set BEAM_SIZE = 1")
        targets, room = model.length("targets").size, model.decoder.most_tokens
        usual = targets if "inputs" in model.lengths else _USUAL_COMPLETION
        new_tokens = model.decoding.max_length or min(usual, room // 2 if room else usual)
        model.decoder.check_length(new_tokens + 1, "MAX_DECODE_LENGTH, with a prompt")
        prompt = model.lengths.get("inputs", targets)
        temperature = model.decoding.temperature or 1.0
        decoding = dataclasses.replace(
            model.decoding, max_length=new_tokens, temperature=temperature
        )
        return cls(decoding, min(prompt, room - new_tokens) if room else prompt, steps_per_batch)

    @property
    def length(self) -> Dimension:
        """Of a row."""
        return Dimension("length", self.prompt_length + self.decoding.new_tokens)

    @property
    def cache_length(self) -> int:
        """The last token is never read."""
        return self.length.size - 1

    @property
    def prompt_features(self) -> Features:
        """What the data gives. A prompt that is too long loses its start."""
        return {PROMPT: TokenFeature(Dimension("length", self.prompt_length), prefix="inputs")}

    @property
    def features(self) -> Features:
        """What the step reads: a prompt, and then a completion."""
        return {"targets": TokenFeature(self.length, prefix="inputs")}


def as_language_model(model: Model, method: str) -> LanguageModel:
    """Refuses any other kind."""
    if not isinstance(model, LanguageModel):
        raise UserError(
            f"{method} trains a decoder-only LanguageModel, as of configs/lm.gin, "
            f"and MODEL is a {type(model).__name__}"
        )
    return model
