"""A language model's loss for each byte of text, which compares models of different tokenizers."""

import math
from collections.abc import Iterable

import numpy as np

from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.files.example_files import batched
from meshtrain.data.files.formats import Example
from meshtrain.data.rows.packing import make_rows
from meshtrain.data.text.vocabulary import Numerals, Vocabulary
from meshtrain.training.run.run import Run
from meshtrain.training.step.terms import Terms

_TEXT_FIELDS = ("text", "targets", "targets_pretokenized")  # Where a set's predicted text may be.
_EXAMPLES_AT_ONCE = 128
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # How a tokenizer decodes one.


class BitsPerByte:
    """Gives `tokens` and `bits_per_byte` for a decoder-only model on one evaluation set.

    Only the bytes of predicted tokens count. A context that is given, a row's first token and a
    tail that is cut off cost no bits, so their bytes would flatter the model.
    """

    def __init__(self, run: Run, eval_set: EvalSet) -> None:
        vocabulary = run.corpus.vocabulary
        self._bytes = 0.0
        if not isinstance(vocabulary, Numerals):  # Bare ids stand for no text.
            scale = _original_over_decoded(eval_set.originals, vocabulary)
            self._bytes = _predicted_bytes(run, eval_set) * scale

    def __call__(self, terms: Terms) -> dict[str, float]:
        """The figures for the row, from the terms of the whole set."""
        calls = terms.losses.get("cross_entropy", ())
        tokens = round(sum(float(call.weight.sum()) for call in calls))
        if not (tokens and self._bytes):
            return {"tokens": tokens}
        bits = sum(float(call.total.sum()) for call in calls) / math.log(2)
        return {"tokens": tokens, "bits_per_byte": bits / self._bytes}


def _predicted_bytes(run: Run, eval_set: EvalSet) -> int:
    """The size of the text that the predicted tokens decode to."""
    vocabulary = run.corpus.vocabulary

    def size(ids: np.ndarray) -> int:
        return len(vocabulary.decode(ids.tolist()).strip(_PART_OF_A_CHARACTER).encode())

    total = 0
    for chunk in batched(eval_set.examples, _EXAMPLES_AT_ONCE):
        rows = make_rows(chunk, run.features, run.corpus.token_ids)  # As the model gets them.
        is_predicted = (rows["targets_positions"] > 0) & ~rows["targets_in_prefix"]
        for ids, flags in zip(rows["targets"], is_predicted, strict=True):
            edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
            # Tokens are decoded after the text before them, or a first space would be lost.
            total += sum(size(ids[:end]) - size(ids[:start]) for start, end in edges.reshape(-1, 2))
    return total


def _original_over_decoded(originals: Iterable[Example], vocabulary: Vocabulary) -> float:
    """The size of the set's texts, over their size once they are tokenised and decoded again.

    It is 1 unless the tokenizer changes a text, as by joining spaces or with an unknown token.
    """
    original = decoded = 0
    for chunk in batched(originals, _EXAMPLES_AT_ONCE):
        values = [example.get(field) for example in chunk for field in _TEXT_FIELDS]
        texts = [value for value in values if isinstance(value, str)]
        original += sum(len(text.encode()) for text in texts)
        decoded += sum(len(vocabulary.decode(ids).encode()) for ids in vocabulary.encode(texts))
    return original / decoded if decoded else 1.0
