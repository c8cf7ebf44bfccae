"""Plain text files, cut into lines or paragraphs, or taken whole."""

import itertools
from collections.abc import Collection, Iterable, Iterator

from etils import epath

from meshtrain.data.files.file_types import file_type
from meshtrain.data.files.lines import MAX_CHARACTERS, NumberedLine, read_lines, too_long
from meshtrain.data.text.documents import parsed
from meshtrain.language.errors import UserError


def passages(
    path: epath.Path, encoding: str, unit: str, columns: Collection[object]
) -> Iterator[str]:
    """Each `unit` of a file that is not blank.

    Args:
        columns: If the first line is JSON with any of these, the file is a misnamed table.
    """
    if ".tfrecord" in path.name:
        raise UserError(
            f"{path} is a TFRecord of ids. Name such files by themselves, and with a glob that "
            f"spells their suffix, as in {path.parent}/*.tfrecord*"
        )
    lines = read_lines(path, encoding)
    first = list(itertools.islice(lines, 1))
    row = parsed(first[0][1]) if first and file_type(path) != ".txt" else None
    if isinstance(row, dict) and not row.keys().isdisjoint(columns):
        raise UserError(
            f"{path} holds JSON lines, but its name does not say so. End the name in .jsonl "
            "to read its columns, or in .txt to train on the JSON itself."
        )
    lines = itertools.chain(first, lines)
    if unit == "line":
        texts = (line for _, line in lines)
    else:
        runs = itertools.groupby(lines, key=lambda line: unit == "file" or is_blank(line[1]))
        texts = (_joined(path, run) for _, run in runs)
    return itertools.filterfalse(is_blank, texts)


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def _joined(path: epath.Path, lines: Iterable[NumberedLine]) -> str:
    kept, size = [], 0
    for number, line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_CHARACTERS:
            raise too_long(
                f"{path}:{number + 1 - len(kept)}: the passage", "set a smaller TEXT_UNIT"
            )
    return "\n".join(kept)
