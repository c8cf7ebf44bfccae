"""A language model's loss for each byte of text, which compares models of different tokenizers."""

import contextlib
import math

import numpy as np

from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.rows.packing import make_rows
from meshtrain.data.text.documents import batched
from meshtrain.data.text.objectives import Continuation
from meshtrain.data.text.vocabulary import Numerals, Vocabulary
from meshtrain.language import UserError
from meshtrain.training.inference.scoring import Scorer
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays
from meshtrain.training.step.terms import Terms

_EXAMPLES_AT_ONCE = 128
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # How a tokenizer decodes one.


def predicts_next_tokens(model: LoadedModel) -> bool:
    encoder = model.encoder
    return isinstance(encoder.objective, Continuation) and list(encoder.features) == ["targets"]


class BitsPerByte:
    """Gives `tokens` and `bits_per_byte` for a model of next tokens, on one evaluation set.

    Only the bytes of predicted tokens count. A context that is given, a row's first token and a
    tail that is cut off cost no bits, so their bytes would flatter the model.
    """

    def __init__(self, model: LoadedModel, eval_set: EvalSet) -> None:
        self._model, self._examples = model, eval_set.examples
        self.tokens, self._bytes = 0, 0.0
        vocabulary = model.encoder.tokenizer
        for chunk in batched(eval_set.examples, _EXAMPLES_AT_ONCE):
            rows = make_rows(chunk, model.encoder.features, model.encoder.token_ids)
            is_predicted = (rows["targets_positions"] > 0) & ~rows.get(
                "targets_in_prefix", np.False_
            )
            self.tokens += int(is_predicted.sum())
            if not isinstance(vocabulary, Numerals):  # Bare ids stand for no text.
                self._bytes += _predicted_bytes(rows["targets"], is_predicted, vocabulary)
        self._bytes *= self._bytes and _original_over_decoded(eval_set, vocabulary)

    def __call__(self, variables: Arrays, own_loss: Terms | None) -> dict[str, float]:
        """The figures for the row. `own_loss` is the model's on the whole set, if at hand."""
        nats = self._nats(variables, own_loss) if self._bytes else None
        if nats is None:
            return {"tokens": self.tokens}
        return {"tokens": self.tokens, "bits_per_byte": nats / math.log(2) / self._bytes}

    def _nats(self, variables: Arrays, own_loss: Terms | None) -> float | None:
        """The loss's `cross_entropy` over just those tokens, or else the model's scores."""
        calls = own_loss.losses.get("cross_entropy", ()) if own_loss else ()
        if calls:
            is_of_those_tokens = round(sum(float(x.weight.sum()) for x in calls)) == self.tokens
            return sum(float(x.total.sum()) for x in calls) if is_of_those_tokens else None
        with contextlib.suppress(UserError):  # It may have no `score`.
            return -sum(x["score"] for x in Scorer(self._model, self._examples)(variables))
        return None


def _predicted_bytes(rows: np.ndarray, is_predicted: np.ndarray, vocabulary: Vocabulary) -> int:
    """The size of the text that the predicted tokens decode to. Both arrays are [rows, length]."""

    def size(ids: np.ndarray) -> int:
        return len(vocabulary.decode(ids.tolist()).strip(_PART_OF_A_CHARACTER).encode())

    total = 0
    for ids, flags in zip(rows, is_predicted, strict=True):
        edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
        # Tokens are decoded after the text before them, or a first space would be lost.
        total += sum(size(ids[:end]) - size(ids[:start]) for start, end in edges.reshape(-1, 2))
    return total


def _original_over_decoded(eval_set: EvalSet, vocabulary: Vocabulary) -> float:
    """The size of the set's texts, over their size once they are tokenised and decoded again.

    It is 1 unless the tokenizer changes a text, as by joining spaces or with an unknown token.
    """
    original = decoded = 0
    for texts in batched(eval_set.predicted_texts(), _EXAMPLES_AT_ONCE):
        original += sum(len(text.encode()) for text in texts)
        decoded += sum(len(vocabulary.decode(ids).encode()) for ids in vocabulary.encode(texts))
    return original / decoded if decoded else 1.0
