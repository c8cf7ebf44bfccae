"""Gives a run of format 1 or 2 the batches that it would have had, and names any correction.

Format 1 packs each chunk of examples by itself. It reads every file as a seqio task, from a copy in
the temporary folder, and so does format 2 for arrays. Such a run keeps that way to its end, since
its position is TensorFlow's.
"""

import functools
import itertools
import lzma
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from meshtrain.data.dataset import Dataset, SourceSize
from meshtrain.data.files import templates
from meshtrain.data.files.conversations import given_context
from meshtrain.data.files.file_types import (
    DELIMITED_TYPES,
    TABLE_TYPES,
    compression,
    file_type,
    open_bytes,
)
from meshtrain.data.files.folders import find_files
from meshtrain.data.files.records import Records
from meshtrain.data.files.tables.columns import as_text, is_null
from meshtrain.data.files.text_files import TextFiles
from meshtrain.data.findings import Finding
from meshtrain.data.identity import Content, SourceIdentity
from meshtrain.data.rows.packing import is_truncated
from meshtrain.data.settings import Data
from meshtrain.data.sources.dataset import FileDataset
from meshtrain.data.sources.file_set import FileSet
from meshtrain.data.task_dataset import TaskDataset
from meshtrain.data.text.documents import ASSISTANT, GIVEN, Conversation, Example, Pair, batched
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import Continuation
from meshtrain.data.text.tokenizer_files import JsonTokenizer
from meshtrain.data.text.vocabulary import Vocabulary

_CHUNKS_TO_CHECK = 8


def dataset_as_it_began(
    usual: Dataset, saved: Content, data: Data, encoder: Encoder, seed: int, may_restart: bool
) -> Dataset:
    """The older reading of the same data, if the run began so; or else the `usual` one.

    Args:
        may_restart: Whether data that has changed is to be read from its start, as any run would.
    """
    old = usual
    if saved.in_chunks and isinstance(usual, TaskDataset):
        old = TaskDataset(data, encoder, seed, in_chunks=True)
    elif saved.in_chunks and isinstance(usual, FileDataset) and len(data.train_sources) == 1:
        old = _CopiedFiles(usual, data, encoder, seed) if usual.sources[0].files else usual
    return usual if may_restart and old is not usual and old.content() != saved else old


class _CopiedFiles(TaskDataset):
    def __init__(self, usual: FileDataset, data: Data, encoder: Encoder, seed: int) -> None:
        super().__init__(data, encoder, seed, in_chunks=True)
        self._usual = usual
        self._files = FileSet(data.train_patterns, "TRAIN_FILE", data.files, encoder)

    @functools.cached_property
    def _provider(self) -> Any:
        from meshtrain.data.seqio.older_files import tfrecord_task
        from meshtrain.data.seqio.tasks import example_task

        if self._files.hold_ids:
            return tfrecord_task(self._files.paths, self._data.train_split)
        return example_task("TRAIN_FILE", {self._data.train_split: lambda: self._copy})

    @functools.cached_property
    def _copy(self) -> Records:
        return Records(x for path in self._files.paths for x in self._examples_in(path))

    def _examples_in(self, path: epath.Path) -> Iterator[Example]:
        """The space around each line, and each field of a TSV or CSV, is stripped."""
        files, suffix = self._data.files, file_type(path)
        is_by_line = suffix not in TABLE_TYPES and getattr(files, "unit", "") == "line"
        for record in self._files.records([path]):
            if isinstance(record, dict):
                yield record
                continue
            texts = {name: x for name, x in record._asdict().items() if isinstance(x, str)}
            if isinstance(files, TextFiles) and (is_by_line or suffix in DELIMITED_TYPES):
                prefixes = {name: files.inputs_prefix * (name == "inputs") for name in texts}
                texts = {k: x + texts[k].removeprefix(x).strip() for k, x in prefixes.items()}
            yield texts

    @functools.cached_property
    def _identity(self) -> SourceIdentity:
        if self._files.hold_ids:
            return SourceIdentity(checksum=sum(x.stat().length for x in self._files.paths))
        checksum = 0
        for x in (value for example in self._copy for value in example.values()):
            checksum = zlib.crc32(x.encode() if isinstance(x, str) else x.tobytes(), checksum)
        return SourceIdentity(checksum=checksum, examples=len(self._copy))

    def content(self) -> Content:
        return Content(sources=[self._identity], in_chunks=True)

    def sizes(self, step: int = 0) -> list[SourceSize]:
        return [size._replace(name=self._files.name) for size in super().sizes()]

    def eval_sets(self) -> list[Any]:
        return []

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        return self._usual.vocabulary(supplied)


def corrections_since_format_1(dataset: Dataset, encoder: Encoder) -> Iterator[str]:
    """Those that change the ids of some of the data's first examples."""
    if not isinstance(dataset, TaskDataset) or not encoder.token_features:
        return
    from meshtrain.data.seqio.tasks import as_record

    reader, tokenizer = dataset.reader(), encoder.tokenizer
    examples = [example for _ in range(_CHUNKS_TO_CHECK) for example in reader.read()]
    records = [as_record(example, encoder.token_features) for example in examples]
    texts = [text for x in records if not isinstance(x, dict) for text in x.texts]

    end = list(tokenizer.token_ids.stops[:1])
    if isinstance(tokenizer, JsonTokenizer) and tokenizer.configured_stops[:1] != end:
        yield "texts end with the tokenizer's end token, and not the config's first"
    if any(ids != tokenizer.unframed(ids) for ids in tokenizer.encode(texts)):
        yield "a text that has a start or an end token does not get another"
    if isinstance(encoder.objective, Continuation):
        pairs = [(x.inputs, x.targets) for x in records if isinstance(x, Pair)]
        if tokenizer.encode_joined(pairs) != [tuple(tokenizer.encode(x)) for x in pairs]:
            yield "inputs and targets are tokenised as one text"
        encoded = encoder.encode(records, np.random.default_rng(0))
        if any(is_truncated(example, encoder.features) for example in encoded):
            yield "a target that is cut gets no end token"


def corrections_to_rows(dataset: Dataset) -> Iterator[str]:
    """Those since format 2 that leave the tokens of its files as they were."""
    if isinstance(dataset, FileDataset) and any(
        x.rows.shortfall.unlearnable for x in dataset.opened
    ):
        yield "a conversation with nothing left to learn is left out"


def corrections_to_tokens(dataset: Dataset, saved: Content, encoder: Encoder) -> list[str]:
    """Those since format 2 that explain every checksum that no longer matches; or else none."""
    now = dataset.content().sources
    if not isinstance(dataset, FileDataset) or len(now) != len(saved.sources):
        return []
    corrections = []
    for source, opened, old, new in zip(
        dataset.sources, dataset.opened, saved.sources, now, strict=True
    ):
        if (old.checksum, old.examples) == (new.checksum, new.examples):
            continue
        if not source.files:
            return []
        no_reply = opened.findings.counts.get(Finding.NO_REPLY.name, 0)
        gained = opened.examples - (old.examples or 0)
        if not (found := list(_corrections_to(source.files, gained, no_reply, encoder))):
            return []
        corrections += found
    return corrections


def _corrections_to(files: FileSet, gained: int, no_reply: int, encoder: Encoder) -> Iterator[str]:
    """Those that change these files' tokens, and can account for the examples `gained`."""
    if gained < 0 and len(files.paths) < sum(
        len(find_files(x, "TRAIN_FILE")) for x in files.patterns
    ):
        yield "a file that is named twice is read once"
    if gained > 0 and any(map(_has_unread_xz_streams, files.paths)):
        yield "every stream of an xz file is read"
    if gained == 0 and _tests_a_false_value(files):
        yield "INPUTS_TEMPLATE takes false and 0 to be false"
    only_calls = sum(
        not any(x.get("content") for x in record.messages if x["role"] == ASSISTANT)
        for record in files.records()
        if isinstance(record, Conversation)
    )
    if -no_reply <= gained <= only_calls and _has_a_corrected_conversation(files, encoder):
        yield "every part of a conversation is used, and a reply is trained from its start"


def _has_unread_xz_streams(path: epath.Path) -> bool:
    if compression(path) != ".xz":
        return False
    with path.open("rb") as stored, lzma.open(stored) as as_before, open_bytes(path) as whole:
        return sum(map(len, as_before)) < sum(map(len, whole))


def _tests_a_false_value(files: FileSet) -> bool:
    """Whether the template gives any row other inputs than when every cell was a text."""
    if not (template := getattr(files.format, "inputs_template", None)):
        return False
    for path in files.paths:
        for _, shown, _ in files.format.prompts(path, with_targets=True):
            cells = {name.strip().casefold(): x for name, x in shown.items()}
            as_texts = {
                name: "" if is_null(x) else x if isinstance(x, list | dict) else as_text(x, name)
                for name in templates.variables_of(template)
                for x in [cells.get(f"input_{name}".casefold(), cells.get(name.casefold()))]
            }
            if templates.render(template, as_texts) != shown["inputs"]:
                return True
    return False


def _has_a_corrected_conversation(files: FileSet, encoder: Encoder) -> bool:
    for chunk in batched(files.records(), 100):
        conversations = [x for x in chunk if isinstance(x, Conversation)]
        if not conversations:
            return False
        if any("strftime_now" in source for source in encoder.tokenizer.chat_templates.values()):
            return True
        pairs = zip(conversations, encoder.tokenise(conversations), strict=True)
        if not all(_is_as_before(x, example, encoder.tokenizer) for x, example in pairs):
            return True
    return _has_tools_or_a_system_column(files)


def _has_tools_or_a_system_column(files: FileSet) -> bool:
    prompts = (x for path in files.paths for x in files.format.prompts(path, with_targets=True))
    return any(given_context(prompt.shown) for prompt in prompts)


def _is_as_before(conversation: Conversation, example: Example, tokenizer: Vocabulary) -> bool:
    """Format 2 read only roles and contents, and trained a reply's content and one token more."""
    messages = conversation.messages
    if any(x.keys() != {"role", "content"} or x["role"] == "tool" for x in messages):
        return False
    runs = itertools.groupby(zip(example["targets"], example[GIVEN], strict=True), lambda x: x[1])
    learned = [[token for token, _ in run][:-1] for is_given, run in runs if not is_given]
    texts = [tokenizer.decode(ids, keep_special=True).strip() for ids in learned]
    return texts == [x["content"].strip() for x in messages if x["role"] == ASSISTANT]
