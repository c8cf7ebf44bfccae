"""Cuts texts into overlapping windows, so that evaluation predicts each token from a long context.

Nine tokens, with a row of 4 and a stride of 2. A capital is predicted, and a small letter is given:

    a B C D
        c d E F
            e f G H
                g h I

These are the windows of transformers' guide to perplexity, and of Press et al. (2021). With a
stride of a whole row they do not overlap, and no window's first token is predicted.
"""

from collections.abc import Iterator, Sequence

from meshtrain.data.text.documents import Example
from meshtrain.data.text.objectives import framed_text
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError


def encode_in_windows(
    examples: Sequence[Example], vocabulary: Vocabulary, length: int, stride: int
) -> Iterator[Example]:
    """The windows of each tokenised `text`, with the special tokens that training gives it."""
    if stride > length:
        raise UserError(
            f"EVAL_STRIDE = {stride} would skip tokens, since a row holds {length} "
            f"(TASK_FEATURE_LENGTHS); set it to at most {length}"
        )
    if "text" not in examples[0]:
        raise UserError(
            "EVAL_STRIDE slides over plain text, but the evaluation data has the fields "
            f"{sorted(examples[0])}; set it to None"
        )
    for example in examples:
        ids = framed_text(list(map(int, example["text"])), vocabulary)
        yield from sliding_windows(ids, length, stride)


def sliding_windows(ids: list[int], length: int, stride: int) -> Iterator[Example]:
    """Each window as `inputs`, which are given, and `targets`, which no earlier window held."""
    end = 0
    for start in range(0, len(ids), stride):
        first_target = max(end, start + 1)
        end = min(start + length, len(ids))
        if first_target < end:
            yield {"inputs": ids[start:first_target], "targets": ids[first_target:end]}
