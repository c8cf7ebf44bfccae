"""The corrections since format 2 that change what a run's files give.

Such a run's checkpoint has a checksum of its tokens, which no longer matches. If one of these
explains that, the run keeps its place, and is told. Otherwise its data has changed.
"""

import itertools
from collections.abc import Iterator

from meshtrain.data.file_checks import listed
from meshtrain.data.files.conversations import ASSISTANT, Conversation
from meshtrain.data.files.example_files import batched, example_files
from meshtrain.data.files.file_types import compression
from meshtrain.data.files.formats import GIVEN, Example
from meshtrain.data.settings import Data
from meshtrain.data.store.sources import is_prepared
from meshtrain.data.text.encoding import Encoder
from meshtrain.paths.names import find_files

_CHUNK_SIZE = 100


def corrections(data: Data, encoder: Encoder) -> Iterator[str]:
    names = [name for name in listed(data.train_file) if not is_prepared(name)]
    paths = find_files(names, "TRAIN_FILE")
    if len(paths) < sum(len(find_files(name, "TRAIN_FILE")) for name in names):
        yield "a file that is named twice is read once"
    if any(compression(path) == ".xz" for path in paths):
        yield "every stream of an xz file is read"
    if paths and getattr(data.files, "inputs_template", None):
        yield "INPUTS_TEMPLATE takes false and 0 to be false"
    if any(_has_a_corrected_conversation(name, data, encoder) for name in names):
        yield "every part of a conversation is used, and a reply is trained from its first token"


def _has_a_corrected_conversation(name: str, data: Data, encoder: Encoder) -> bool:
    files = example_files(name, "TRAIN_FILE", data, encoder.features)
    for rows in batched(files.examples(files.paths()), _CHUNK_SIZE):
        if "messages" not in rows[0]:
            return False
        if any("strftime_now" in source for source in encoder.tokenizer.chat_templates.values()):
            return True
        examples = encoder.objective.from_conversations(rows, encoder.tokenizer)
        if not all(_is_as_before(x, y, encoder) for x, y in zip(rows, examples, strict=True)):
            return True
    return False


def _is_as_before(row: Example, example: Example, encoder: Encoder) -> bool:
    """Format 2 read only roles and contents, and trained a reply's content and one token more."""
    conversation = Conversation.from_json(row["messages"])
    messages = conversation.messages
    has_more = any(message.keys() != {"role", "content"} for message in messages)
    if has_more or conversation.has_context:
        return False
    runs = itertools.groupby(zip(example["targets"], example[GIVEN], strict=True), lambda x: x[1])
    learned = [[token for token, _ in run][:-1] for is_given, run in runs if not is_given]
    texts = [encoder.tokenizer.decode(ids, keep_special=True).strip() for ids in learned]
    return texts == [x["content"].strip() for x in messages if x["role"] == ASSISTANT]
