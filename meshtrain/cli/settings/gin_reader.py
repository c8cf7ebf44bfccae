"""Gathers bindings from gin files and from flags. A later binding replaces an earlier one."""

import importlib.util
import io
import os
import pathlib
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath
from gin import config_parser

from meshtrain import upgrades
from meshtrain.cli.settings.bindings import Binding, Bindings, Key, Macro, Reference
from meshtrain.cli.settings.imports import Imports
from meshtrain.cli.settings.registry import our_selector
from meshtrain.data.files.lines import read_lines
from meshtrain.language.errors import UserError, located, suggest
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.paths.names import rejoined, split_list
from meshtrain.training.storage.run_folder import SAVED_HEADER

MAX_INCLUDE_DEPTH = 32


def shipped_folder() -> epath.Path:
    """Where the installed gin files are."""
    spec = importlib.util.find_spec("meshtrain_gin")
    assert spec
    return epath.Path(next(iter(spec.submodule_search_locations or ()))).resolve()


class _Delegate(config_parser.ParserDelegate):
    """Has gin's parser make our plain `Reference` and `Macro`, in place of its own."""

    def __init__(self, imports: Imports, from_user: bool, is_saved: bool = False) -> None:
        self.from_user, self.is_saved, self._imports = from_user, is_saved, imports

    def key(self, statement: Any) -> Key:
        """A statement's left side. gin parses a macro as a selector with no parameter."""
        if not statement.arg_name:
            return Key("/".join(filter(None, [statement.scope, statement.selector])))
        selector = self._completed(statement.selector)
        return Key(statement.arg_name, selector, statement.scope)

    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Reference:
        scope, _, selector = scoped_name.rpartition("/")
        return Reference(scope, self._completed(selector), evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)

    def _completed(self, selector: str) -> str:
        try:
            return self._imports.full_selector(selector, self.from_user)
        except UserError:
            if self.is_saved and (name := upgrades.moved_name(selector, self._imports.modules)):
                return our_selector(name)
            raise


class GinReader:
    """Reads files, texts and flags in turn, into `bindings` and `imports`."""

    def __init__(self, search_paths: Sequence[str] = ()) -> None:
        self.bindings: Bindings = {}
        self.imports = Imports()
        self._shipped = shipped_folder()
        self._search_paths = [epath.Path(path).expanduser() for path in rejoined(search_paths)]
        self._including: list[epath.Path] = []  # The file being read, after those that include it.

    def read_file(self, name: str) -> None:
        path = self._find(os.path.expanduser(name))
        if path in self._including or len(self._including) >= MAX_INCLUDE_DEPTH:
            cause = "in a cycle" if path in self._including else f"over {MAX_INCLUDE_DEPTH} deep"
            chain = " -> ".join(file.name for file in [*self._including, path])
            raise UserError(f"gin files include each other {cause}: {chain}")
        text = "".join(f"{line}\n" for _, line in read_lines(path, setting=None))
        self._including.append(path)
        # A shipped file holds defaults, unless it describes a data set that the user has chosen.
        is_default = (
            path.is_relative_to(self._shipped) and path.parent.parent != self._shipped / "tasks"
        )
        self.read_text(text, str(path), from_user=not is_default)
        self._including.pop()

    def read_text(self, text: str, origin: str, from_user: bool = True) -> None:
        """Reads gin statements. `origin` is the file or the flag, for messages."""
        delegate = _Delegate(self.imports, from_user, text.startswith(SAVED_HEADER))
        for statement in _parse(text, origin, delegate):
            where = f"{origin}:{statement.location.line_num}" if self._including else origin
            try:
                self._apply(statement, where, delegate)
            except UserError as error:
                if isinstance(statement, config_parser.IncludeStatement) and self._including:
                    raise UserError(f"{error}\n  included from {where}") from error
                raise UserError(f"{where}: {error}") from error

    def read_flag(self, name: str, text: str) -> None:
        """`--gin.NAME=text`, where `text` is a gin value or else stands for itself."""
        where, delegate = f"--gin.{name}", _Delegate(self.imports, from_user=True)
        (statement,) = _parse(f"{name} = None", where, delegate)
        value, *alternatives = _readings(name, text, where, delegate)
        with located(where):
            binding = Binding(value, where, from_user=True, alternatives=tuple(alternatives))
            self.bind(delegate.key(statement), binding)

    def bind(self, key: Key, binding: Binding) -> None:
        if earlier := self.bindings.get(key):
            binding.replaced = (*earlier.replaced, earlier.value)
        self.bindings[key] = binding

    def _apply(self, statement: Any, where: str, delegate: _Delegate) -> None:
        if isinstance(statement, config_parser.BindingStatement):
            binding = Binding(
                statement.value, where, delegate.from_user, is_saved=delegate.is_saved
            )
            self.bind(delegate.key(statement), binding)
        elif isinstance(statement, config_parser.IncludeStatement):
            self.read_file(statement.filename)
        elif isinstance(statement, config_parser.ImportStatement):
            has_short_name = statement.is_from or statement.alias
            self.imports.add(statement.module, statement.bound_name() if has_short_name else None)

    def _find(self, name: str) -> epath.Path:
        """Looks here, beside the including file, in the search paths, then among our files."""
        beside = [self._including[-1].parent] if self._including else []
        folders = [epath.Path(), *beside, *self._search_paths, self._shipped]
        if beside and beside[0].is_relative_to(self._shipped):
            folders = [self._shipped]  # A user's file of the same name must not stand in for ours.
        candidates = [epath.Path(name)] if is_in_bucket(name) else [x / name for x in folders]
        for path in candidates:
            if path.exists() and not path.is_dir():
                return path if is_in_bucket(path) else path.resolve()
        ours = pathlib.Path(self._shipped)  # Its glob, unlike epath's, takes the folder as it is.
        shipped = [str(path.relative_to(ours)) for path in ours.glob("*/**/*.gin")]
        searched = ", ".join(str(folder.resolve()) for folder in folders)
        raise UserError(f"there is no gin file {name} in {searched}. {suggest(name, shipped)}")


def _readings(name: str, text: str, where: str, delegate: _Delegate) -> list[Any]:
    """What a flag's text may stand for, likeliest first: for `1,2` a text, or a list of texts.

    The setting's type chooses among them later.
    """
    # A reference, a list of those, a dict or a macro.
    is_gin_syntax = text.lstrip().startswith(("@", "[@", "{", "%"))
    as_text = [text, split_list(text)]
    is_jinja = text.lstrip().startswith(("{{", "{%"))
    if is_jinja or (is_gin_syntax and os.path.exists(text.partition("/")[0])):
        return as_text
    try:
        (statement,) = _parse(f"{name} = {text}", where, delegate)
        readings = [statement.value]
    except ValueError:
        if is_gin_syntax:
            raise
        readings = []
    if text.lower() in ("true", "false"):
        readings.append(text.lower() == "true")
    return readings if is_gin_syntax else readings + as_text


def _parse(text: str, origin: str, delegate: _Delegate) -> Iterator[Any]:
    """The statements one at a time, since an import may register what the next one names."""
    parser = None
    try:
        parser = config_parser.ConfigParser(io.StringIO(text + "\n"), delegate)
        yield from parser
    except (SyntaxError, tokenize.TokenError, TypeError, ValueError) as error:
        number = parser.current_token.start[0] if parser else 1
        lines = text.splitlines() or [""]
        where = f"{origin}:{number}" if "\n" in text else origin
        cause = error if isinstance(error, UserError) else f"gin cannot read this ({error.args[0]})"
        raise UserError(
            f"{where}: {cause}\n  {lines[min(number, len(lines)) - 1].strip()[:200]}"
        ) from error
