"""Python's language reference, which every CPython ships: real text that needs no download."""

import functools
import re
import zlib
from pydoc_data.topics import topics

import seqio

from meshtrain.data.seqio.tasks import example_task

_HELD_OUT_ONE_IN = 10


def paragraphs(held_out: bool) -> list[dict[str, str]]:
    """The distinct paragraphs that are held out for validation, or else all the others."""
    blocks = (block for name in sorted(topics) for block in re.split(r"\n\s*\n", topics[name]))
    on_one_line = (" ".join(block.split()) for block in blocks if block.strip())
    distinct = dict.fromkeys(on_one_line)  # Unlike a set, it keeps their order.
    return [{"text": text} for text in distinct if _is_held_out(text) == held_out]


def _is_held_out(paragraph: str) -> bool:
    """Chooses a paragraph's split by its text alone, since the topics repeat whole sections."""
    return zlib.crc32(paragraph.encode()) % _HELD_OUT_ONE_IN == 0


_splits = {
    "train": functools.partial(paragraphs, held_out=False),
    "validation": functools.partial(paragraphs, held_out=True),
}
seqio.TaskRegistry.add_provider("python_reference", example_task("python_reference", _splits))
