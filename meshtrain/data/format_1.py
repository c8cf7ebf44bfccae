"""All that only a run begun in format 1 needs, to go on with the batches that it would have had.

Such a run packs each chunk of examples by itself, and its position holds TFDS's cache. It reads
text files through `tf.data`, from a copy in the temporary folder, and strips the space around each
line and each field of a TSV or CSV.
Its later checkpoints are told by their lack of `DATA_FORMAT`, as its first ones are.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from meshtrain.data.files.example_files import ExampleFiles
from meshtrain.data.files.file_types import TABLE_TYPES, file_type
from meshtrain.data.files.formats import Example
from meshtrain.data.files.text_files import TextFiles
from meshtrain.data.origins import DATA_FORMAT, FileOrigin, Origin, TaskOrigin
from meshtrain.data.rows.packing import is_truncated
from meshtrain.data.settings import Data
from meshtrain.data.store.origin import StoreOrigin
from meshtrain.data.store.sources import is_prepared
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import Continuation
from meshtrain.data.text.tokenizer_files import JsonTokenizer

_CHUNKS_TO_CHECK = 8


def origin_to_go_on_with(usual: Origin, saved: Mapping[str, Any], may_restart: bool) -> Origin:
    """Format 1's reading of the same data, if the run began so; or else the `usual` origin.

    Args:
        saved: What the run's checkpoint says of its data.
        may_restart: Whether data that has changed is to be read from its start, as any run would.
    """
    if not saved or DATA_FORMAT.keys() <= saved.keys():
        return usual
    arguments = usual.data, usual.encoder, usual.seed
    old: Origin
    if isinstance(usual, TaskOrigin):
        old = _ChunkedTask(*arguments)
    elif isinstance(usual, StoreOrigin) and _names_only_files(usual.data):
        old = _StrippedFiles(*arguments)
    else:
        return usual
    has_moved_on = may_restart and not old.identity().items() <= saved.items()
    return usual if has_moved_on else old


def corrections(origin: Origin) -> list[str]:
    """The corrections since format 1 that change the ids of some of the data's first examples."""
    encoder = origin.encoder
    if not isinstance(origin, _ChunkedTask | _StrippedFiles) or not encoder.token_features:
        return []
    rng, tokenizer = np.random.default_rng(0), encoder.tokenizer
    reader = origin.reader(rows_per_shard=1, shards=1, index=0)
    examples = [example for _ in range(_CHUNKS_TO_CHECK) for example in reader.read(rng)]
    texts = [value for example in examples for value in example.values() if isinstance(value, str)]
    pairs = [(x["inputs"], x["targets"]) for x in examples if isinstance(x.get("inputs"), str)]
    is_decoder = isinstance(origin.data.objective, Continuation)

    found = []
    end = list(tokenizer.token_ids.stops[:1])
    if isinstance(tokenizer, JsonTokenizer) and tokenizer.configured_stops[:1] != end:
        found.append("texts end with the tokenizer's end token, and not the config's first")
    if any(ids != tokenizer.unframed(ids) for ids in tokenizer.encode(texts)):
        found.append("a text that has a start or an end token does not get another")
    if is_decoder and tokenizer.encode_joined(pairs) != [tuple(tokenizer.encode(x)) for x in pairs]:
        found.append("inputs and targets are tokenised as one text")
    if is_decoder and any(is_truncated(x, encoder.features) for x in encoder.encode(examples, rng)):
        found.append("a target that is cut gets no end token")
    return found


def _names_only_files(data: Data) -> bool:
    if isinstance(data.train_file, str):
        return not is_prepared(data.train_file)
    return not isinstance(data.train_file, Mapping)


class _ChunkedTask(TaskOrigin):
    fills_rows = False
    tfds_may_cache = True

    def identity(self) -> dict[str, Any]:
        return {"training data": super().identity()["training data"]}


class _StrippedFiles(FileOrigin):
    def __init__(self, data: Data, encoder: Encoder, seed: int) -> None:
        super().__init__(data, encoder, seed)
        files = self._files
        self._files = ExampleFiles(files.patterns, "TRAIN_FILE", self._read, check=lambda _: None)

    def _read(self, path: epath.Path) -> Iterator[Example]:
        files, objective = self.data.files, self.encoder.objective
        assert isinstance(files, TextFiles)
        examples = files.examples(path, objective.takes_text, objective.takes_pairs)
        is_by_line = file_type(path) not in TABLE_TYPES and files.unit == "line"
        if not (is_by_line or file_type(path) in (".tsv", ".csv")):
            return examples
        return (_stripped(example, files.inputs_prefix) for example in examples)


def _stripped(example: Example, inputs_prefix: str) -> Example:
    """The example with no space around what the file gave. The prefix keeps its own."""
    stripped = {field: text.strip() for field, text in example.items()}
    if "inputs" in example:
        stripped["inputs"] = inputs_prefix + example["inputs"].removeprefix(inputs_prefix).strip()
    return stripped
