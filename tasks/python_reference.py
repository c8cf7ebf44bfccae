"""Python's language reference, which every CPython ships: real text that needs no download."""

import functools
import re
import zlib
from pydoc_data.topics import topics

import seqio

from meshtrain.data.tf.seqio_tasks import example_task

_HELD_OUT_ONE_IN = 10


def paragraphs(held_out: bool) -> list[dict[str, str]]:
    """The topics repeat whole sections, so a paragraph's split goes by its text alone."""
    blocks = (block for name in sorted(topics) for block in re.split(r"\n\s*\n", topics[name]))
    distinct = dict.fromkeys(" ".join(block.split()) for block in blocks if block.strip())
    return [
        {"text": text}
        for text in distinct
        if (zlib.crc32(text.encode()) % _HELD_OUT_ONE_IN == 0) == held_out
    ]


_splits = {
    "train": functools.partial(paragraphs, held_out=False),
    "validation": functools.partial(paragraphs, held_out=True),
}
seqio.TaskRegistry.add_provider("python_reference", example_task("python_reference", _splits))
