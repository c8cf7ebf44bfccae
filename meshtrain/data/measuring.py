"""Looks at the examples at the start of a run's files, before it trains on them."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshtrain.data.files.example_files import batched, example_files
from meshtrain.data.files.formats import Example
from meshtrain.data.rows.packing import token_count
from meshtrain.data.settings import Data
from meshtrain.data.store.sources import is_prepared
from meshtrain.data.text.encoding import Encoder

_CHUNK_SIZE = 100

logger = logging.getLogger(__name__)


def longest_examples(data: Data, encoder: Encoder) -> dict[str, int]:
    """Each feature's most tokens in a pair or a conversation. Plain text fits any row."""
    files = {"TRAIN_FILE": data.train_file, "EVAL_FILE": data.eval_file}
    longest = dict.fromkeys(encoder.token_features, 0)
    for _, example in _first_examples(files, data, encoder, chunks_of_a_source=100):
        for name, feature in encoder.token_features.items():
            longest[name] = max(longest[name], token_count(example, name, feature))
    return longest


def warn_of_joined_tokens(data: Data, encoder: Encoder) -> None:
    """Tells of a decoder's pairs whose inputs are other tokens in training than as a prompt."""
    first = _first_examples({"TRAIN_FILE": data.train_file}, data, encoder, chunks_of_a_source=5)
    pairs = [(row, example) for row, example in first if "inputs" in row]
    joined = [
        row
        for row, example in pairs
        if encoder.objective.prompt(row["inputs"], encoder.tokenizer)["inputs"] != example["inputs"]
    ]
    if joined:
        logger.warning(
            f"In {len(joined)} of the first {len(pairs)} pairs, one token has the end of the "
            f"inputs and the start of the targets, as in {joined[0]['inputs'][-20:]!r} and "
            f"{joined[0]['targets'][:20]!r}. The model never sees such inputs as a prompt ends "
            "them. Start each target with its own space, or end each input with a line break."
        )


def _first_examples(
    names_by_setting: Mapping[str, Any], data: Data, encoder: Encoder, chunks_of_a_source: int
) -> Iterator[tuple[Example, Example]]:
    """Pairs and conversations, each as its file has it and as it is tokenised."""
    for setting, names in names_by_setting.items():
        for name in [names] if isinstance(names, str) else names or ():
            files = example_files(name, setting, data, encoder.features)
            if files.hold_ids or is_prepared(name):
                continue
            chunks = batched(files.examples(files.paths()), _CHUNK_SIZE)
            for chunk in itertools.islice(chunks, chunks_of_a_source):
                if "text" in chunk[0]:
                    break
                yield from zip(chunk, encoder.encode(chunk, np.random.default_rng(0)), strict=True)
