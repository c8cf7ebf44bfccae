"""Reads users' files as text."""

import codecs
import contextlib
import io
from collections.abc import Iterator

from etils import epath

from meshtrain.data.files.file_types import open_bytes
from meshtrain.language.errors import UserError

MAX_CHARACTERS = 2**24  # Of a line, a passage or a cell.

NumberedLine = tuple[int, str]  # Lines are numbered from 1.

# Decodes bad bytes as NUL, which no text holds, so that the fault gets its line's number.
_BAD_BYTES_AS_NUL = "meshtrain.nul"
codecs.register_error(_BAD_BYTES_AS_NUL, lambda error: ("\0", error.end))


def read_lines(
    path: epath.Path, encoding: str = "utf-8", setting: str | None = "FILE_ENCODING"
) -> Iterator[NumberedLine]:
    """Each line with its number, and without its line ending or a byte-order mark.

    Args:
        setting: The setting that chooses the encoding, for messages; or None if none does.
    """
    with _open_text(path, encoding, setting) as text:
        # Reading stops just past the limit, so a file with no line breaks cannot fill the memory.
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
            if "\0" in line:
                raise _not_text(f"{path}:{number}", encoding, setting)
            if len(line) > MAX_CHARACTERS:
                raise too_long(f"{path}:{number}: the line")
            yield number, line.removeprefix("\ufeff").removesuffix("\n")


def read_text(path: epath.Path, encoding: str, size: int = -1) -> str:
    """The first `size` characters, or all of them, less a byte-order mark."""
    with _open_text(path, encoding, "FILE_ENCODING") as file:
        text, bad_byte, _ = file.read(size).partition("\0")
    if bad_byte:
        number = text.count("\n") + 1
        raise _not_text(f"{path}:{number}", encoding, "FILE_ENCODING")
    return text.removeprefix("\ufeff")


@contextlib.contextmanager
def _open_text(path: epath.Path, encoding: str, setting: str | None) -> Iterator[io.TextIOWrapper]:
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding, errors=_BAD_BYTES_AS_NUL)
        except LookupError as error:
            raise UserError(f"{setting}: {error}; try 'utf-8', 'utf-16' or 'cp1252'") from error
        except UnicodeError as error:  # UTF-16 or UTF-32, with no byte-order mark.
            raise _not_text(f"{path}:1", encoding, setting) from error


def too_long(what: str, advice: str = "break it up") -> UserError:
    return UserError(f"{what} is over the limit of {MAX_CHARACTERS:,} characters; {advice}")


def _not_text(where: str, encoding: str, setting: str | None) -> UserError:
    other_fix = f", or name its encoding, as in --gin.{setting}=cp1252" if setting else ""
    return UserError(
        f"{where}: this is not {encoding} text, or it holds a NUL character. Save it as {encoding} "
        f"with none{other_fix}. Unpack an archive, and give a compressed file its suffix."
    )
