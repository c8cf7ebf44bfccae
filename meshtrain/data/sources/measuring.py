"""Looks at the pairs and conversations at the start of a run's files, before it trains on them."""

import itertools
import logging
from collections.abc import Iterable, Iterator

from meshtrain.data.rows.packing import token_count
from meshtrain.data.sources.file_set import FileSet
from meshtrain.data.text.documents import Example, Pair, Record, Text, batched
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import Continuation

_CHUNK_SIZE = 100

logger = logging.getLogger(__name__)


def longest_examples(file_sets: Iterable[FileSet], encoder: Encoder) -> dict[str, int]:
    """Each feature's most tokens in a pair or a conversation. Plain text fits any row."""
    examples = [x for files in file_sets for _, x in _first_examples(files, encoder, 10_000)]
    return {
        name: max((token_count(example, name, feature) for example in examples), default=0)
        for name, feature in encoder.token_features.items()
    }


def warn_of_joined_tokens(files: FileSet, encoder: Encoder) -> None:
    """Tells of a decoder's pairs whose inputs are other tokens in training than as a prompt."""
    if not isinstance(objective := encoder.objective, Continuation):
        return
    pairs = [(x, y) for x, y in _first_examples(files, encoder, 500) if isinstance(x, Pair)]
    joined = [
        x for x, y in pairs if objective.prompt(x, encoder.tokenizer)["inputs"] != y["inputs"]
    ]
    if joined:
        logger.warning(
            f"In {len(joined)} of the first {len(pairs)} pairs, one token has the end of the "
            f"inputs and the start of the targets, as in {joined[0].inputs[-20:]!r} and "
            f"{joined[0].targets[:20]!r}. The model never sees such inputs as a prompt ends "
            "them. Start each target with its own space, or end each input with a line break."
        )


def _first_examples(
    files: FileSet, encoder: Encoder, count: int
) -> Iterator[tuple[Record, Example]]:
    """Each as its file has it, and as it is tokenised."""
    for chunk in batched(
        itertools.islice(() if files.hold_ids else files.records(), count), _CHUNK_SIZE
    ):
        if isinstance(chunk[0], Text | dict):
            return
        yield from zip(chunk, encoder.tokenise(chunk), strict=True)
