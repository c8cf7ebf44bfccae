"""Reads users' files line by line."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO

from etils import epath

from meshtrain.language.errors import UserError

MAX_LINE_CHARACTERS = 2**24

NumberedLine = tuple[int, str]  # Lines are numbered from 1.

# Decodes bad bytes as NUL, which no text holds, so that the fault gets its line's number.
_BAD_BYTES_AS_NUL = "meshtrain.nul"
codecs.register_error(_BAD_BYTES_AS_NUL, lambda error: ("\0", error.end))


def file_type(path: epath.Path) -> str:
    """The suffix that tells the format: `.tsv` for `Train.TSV.gz`."""
    return epath.Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_bytes(path: epath.Path) -> Iterator[IO[bytes]]:
    """Opens a file, unzipping it if its name ends in `.gz`."""
    try:
        with path.open("rb") as file:
            yield gzip.open(file) if path.suffix.lower() == ".gz" else file  # type: ignore[misc]  # noqa: SIM115
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def read_lines(
    path: epath.Path, encoding: str = "utf-8", setting: str | None = "FILE_ENCODING"
) -> Iterator[NumberedLine]:
    """Each line with its number, and without its line ending or a byte-order mark.

    Args:
        setting: The setting that chooses the encoding, for messages; or None if none does.
    """
    try:
        codecs.lookup(encoding)
    except LookupError as error:
        raise UserError(f"{setting}: {error}; try 'utf-8', 'utf-16' or 'cp1252'") from error
    other_fix = f", or name its encoding, as in --gin.{setting}=cp1252" if setting else ""
    fault = f"this is not {encoding} text. Save it as {encoding}{other_fix}."
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, errors=_BAD_BYTES_AS_NUL)
        # Reading stops just past the limit, so a file with no line breaks cannot fill the memory.
        lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), "")
        try:
            for number, line in enumerate(lines, 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{path}:{number}: the line is over the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters; break it up"
                    )
                if "\0" in line:
                    raise UserError(f"{path}:{number}: {fault}")
                yield number, line.removeprefix("\ufeff").removesuffix("\n")
        except UnicodeError as error:  # UTF-16 or UTF-32, with no byte-order mark.
            raise UserError(f"{path}:1: {fault}") from error
