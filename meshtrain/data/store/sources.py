"""One source of `TRAIN_FILE`, and its store: files to tokenise, or a folder that is prepared."""

import ast
import concurrent.futures
import dataclasses
import datetime
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.data.files.example_files import example_files
from meshtrain.data.files.formats import GIVEN, Example
from meshtrain.data.files.text_files import TextFiles
from meshtrain.data.settings import Data
from meshtrain.data.source import Team
from meshtrain.data.store import cache
from meshtrain.data.store.storage import (
    anyone_can_read,
    make_private_folder,
    read_json,
    write_bytes,
    write_json,
)
from meshtrain.data.store.tokens import MANIFEST_FILE, STORE_VERSION, TokenStore
from meshtrain.data.store.writing import REQUESTS_AT_ONCE, StoreWriter
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import framed_text
from meshtrain.data.text.tokenizer_files import load_vocabulary, saved_files
from meshtrain.data.text.vocabulary import DEFAULT_TEMPLATE, TOOL_TEMPLATE, Numerals, Vocabulary
from meshtrain.language.errors import UserError, differences
from meshtrain.paths.names import real_path

RECIPE_FILE = "meshtrain-recipe.json"  # The first file that `--mode=prepare` writes.
_SOURCES_FILE = "meshtrain-sources.json"  # The real path of each file that it read.
_VOCABULARY_FOLDER = "vocabulary"
_MACROS = {"encoding": "FILE_ENCODING", "unit": "TEXT_UNIT"}  # The others are a field's name.

logger = logging.getLogger(__name__)


def is_prepared(name: str) -> bool:
    """Whether this names a store, finished or not."""
    try:
        return any((epath.Path(name) / file).exists() for file in (MANIFEST_FILE, RECIPE_FILE))
    except OSError:  # It is then looked for as files, and the fault is explained there.
        return False


def prepared_from(folder: str) -> list[str]:
    """The files that `--mode=prepare` made this folder from, if it has kept their names."""
    path = epath.Path(folder) / _SOURCES_FILE
    return read_json(path) if path.exists() else []


def _stamps_of(paths: Sequence[epath.Path]) -> list[cache.FileStamp]:
    with concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(cache.stamp_of, paths))


def made_with(data: Data, encoder: Encoder) -> dict[str, Any]:
    """What a store's manifest records of the run that made it."""
    tokenizer = encoder.tokenizer
    return {
        "tokenizer": cache.fingerprint(tokenizer),
        "vocabulary_size": tokenizer.token_ids.size,
        "unknown": tokenizer.unknown,
        "pairs": {
            "objective": repr(encoder.objective),
            "INPUTS_PREFIX": repr(getattr(data.files, "inputs_prefix", "")),
        },
        "conversations": {
            "chat template": cache.digest(tokenizer.chat_templates.get(DEFAULT_TEMPLATE)),
            "template for tools": cache.digest(tokenizer.chat_templates.get(TOOL_TEMPLATE)),
            "special tokens": dict(tokenizer.special_tokens),
        },
    }


class PreparedFolder:
    """A folder that `--mode=prepare` wrote."""

    def __init__(self, folder: str, data: Data, encoder: Encoder) -> None:
        self.name = folder
        self._folder, self._data, self._encoder = epath.Path(folder), data, encoder

    def check(self) -> None:
        """Refuses a folder that is not finished."""
        if not (self._folder / MANIFEST_FILE).exists():
            raise UserError(
                f"TRAIN_FILE names {self._folder}, which --mode=prepare has not finished. Run that "
                "command again, and it goes on from where it stopped."
            )

    def vocabulary(self) -> Vocabulary:
        """The tokenizer that it was prepared with."""
        if (self._folder / _VOCABULARY_FOLDER).exists():
            return load_vocabulary(self._folder / _VOCABULARY_FOLDER, is_a_copy=True)
        return Numerals(self._store.made_with["vocabulary_size"])

    def store(self, cache_folder: epath.Path, team: Team) -> TokenStore:
        """The store, once it is seen to hold what this run would have made of the files."""
        saved, now = self._store.made_with, made_with(self._data, self._encoder)
        if now["tokenizer"] != saved["tokenizer"] and not self._is_configured_as(now["tokenizer"]):
            raise UserError(
                f"{self._folder} was prepared with another tokenizer than this run's, so its ids "
                "mean other tokens. Prepare the files again with this run's VOCABULARY or "
                "PRETRAINED. A run with neither takes the tokenizer of its first prepared folder, "
                f"so to mix folders, prepare the others with VOCABULARY=FIRST/{_VOCABULARY_FOLDER}."
            )
        parts = ["pairs", "conversations"] if GIVEN in self._store.fields else ["pairs"]
        before = {name: x for part in parts for name, x in saved.get(part, {}).items()}
        current = now["pairs"] | now["conversations"]
        if GIVEN not in self._store.fields:
            before.pop("chat template", None)  # Version 1 has it for pairs too.
        if self._store.fields != ["text"]:
            self._refuse(before, {name: current[name] for name in before})
        self._store.verify_old_parts(team.host, team.size)
        if GIVEN in self._store.fields and self._store.version == 1:
            logger.warning(
                f"An earlier release prepared {self._folder}. It left out any tools and weights, "
                "and may not train the first tokens of a reply. Prepare the files again."
            )
        return self._store

    def check_settings(self, has_other_readers: bool) -> None:
        """Refuses a setting for reading files that is set, and that these were not read with.

        Args:
            has_other_readers: Whether the run also has raw files, which the setting may be for.
        """
        recipe, files = self._folder / RECIPE_FILE, self._data.files
        if not recipe.exists() or not isinstance(files, TextFiles):
            return
        call = ast.parse(read_json(recipe)["settings"], mode="eval").body
        assert isinstance(call, ast.Call)
        prepared = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        before, now = {}, {}
        for name, value in dataclasses.asdict(files).items():
            default = getattr(TextFiles, name)
            was = prepared.get(name, default)
            if value != default and not (has_other_readers and was == default):
                macro = _MACROS.get(name, name.upper())
                before[macro], now[macro] = repr(was), repr(value)
        self._refuse(before, now)

    @property
    def holds_plain_text(self) -> bool:
        return self._store.fields == ["text"]

    def _refuse(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        if changes := differences(before, now, ("as prepared", "now")):
            raise UserError(
                f"the examples in {self._folder} were prepared with other settings:\n{changes}\n"
                "Go back to those, or prepare the files again with these."
            )

    def _is_configured_as(self, fingerprint: str) -> bool:
        """Version 1 has the `tokenizer.json` as it came, with no heed of its config."""
        folder = self._folder / _VOCABULARY_FOLDER
        return folder.exists() and cache.fingerprint(load_vocabulary(folder)) == fingerprint

    @functools.cached_property
    def _store(self) -> TokenStore:
        self.check()
        return TokenStore(self._folder)


class RawFiles:
    """Files of text, or TFRecord files of ids, whose store is made when it is first needed."""

    def __init__(self, patterns: Sequence[str], data: Data, encoder: Encoder) -> None:
        self.name = ", ".join(patterns)
        self._data, self._encoder = data, encoder
        self._files = example_files(patterns, "TRAIN_FILE", data, encoder.features)
        self.hold_ids = self._files.hold_ids

    def check(self) -> None:
        """Refuses a pattern that matches no file."""
        self._files.paths()

    def examples(self) -> Iterator[Example]:
        return self._files.examples(self._files.paths())

    @functools.cached_property
    def reading(self) -> dict[str, Any]:
        """What decides the examples: the files as they are now, and how they are read."""
        objective = self._encoder.objective
        return {
            "version": STORE_VERSION,
            "files": cache.digest(self._stamps),
            "settings": repr(self._data.files),
            "kinds of example": [objective.takes_text, objective.takes_pairs],
        }

    def store(self, cache_folder: epath.Path, team: Team) -> TokenStore:
        """The store in the cache. Whatever it lacks is made now."""
        # Only conversations depend on the chat template, which may change with the date.
        recipe = {key: value for key, value in self._recipe.items() if key != "conversations"}
        folder = cache.entry(cache_folder, recipe)
        if not (folder / MANIFEST_FILE).exists() and self._holds_conversations():
            folder = cache.entry(cache_folder, [self._recipe, self._date])
        with cache.writing_to_cache(cache_folder):
            cache.make_entry(folder)
            self._writer(folder).write(team)
        return TokenStore(folder)

    def prepare(self, folder: epath.Path, team: Team) -> TokenStore:
        """Makes or finishes the store in a folder of the user's, with its tokenizer beside it."""
        if team.host == 0:
            self._claim(folder)
        if team.host == 0 and not (folder / MANIFEST_FILE).exists():
            write_json(folder / _SOURCES_FILE, list(map(real_path, self._files.paths())))
            for name, content in saved_files(self._encoder.tokenizer).items():
                write_bytes(folder / _VOCABULARY_FOLDER / name, content)
        team.wait()
        if not (folder / RECIPE_FILE).exists():
            raise UserError(
                f"host {team.host} does not see the {folder} of host 0. Give every host one "
                "--output_dir, in a bucket or on a shared file system."
            )
        if date := read_json(folder / RECIPE_FILE).get("date"):  # It may have begun yesterday.
            self._encoder.tokenizer.date = datetime.date.fromisoformat(date)
        self._writer(folder).write(team)
        return TokenStore(folder)

    def _claim(self, folder: epath.Path) -> None:
        """Marks a folder as this recipe's. One that holds anything else is refused."""
        entries = (
            [path.name for path in folder.iterdir() if path != folder] if folder.exists() else []
        )
        if RECIPE_FILE not in entries:
            if any(not name.startswith(".") for name in entries):
                raise UserError(f"{folder} is not empty; remove it, or choose another --output_dir")
            if not all(map(anyone_can_read, self._files.paths())):
                make_private_folder(folder)
            write_json(folder / RECIPE_FILE, self._recipe | {"date": self._date})
        saved, recipe = read_json(folder / RECIPE_FILE), self._recipe
        if saved["version"] == 1 and MANIFEST_FILE in entries:  # It has no more than these.
            recipe = {name: recipe[name] for name in ("files", "settings", "tokenizer")}
        if changes := differences({name: saved.get(name) for name in recipe}, recipe):
            raise UserError(
                f"{folder} was prepared from other files or settings, and is left as it is:\n"
                f"{changes}\nRemove it, or choose another --output_dir."
            )

    @functools.cached_property
    def _recipe(self) -> dict[str, Any]:
        stops = list(self._encoder.tokenizer.token_ids.stops)  # A text that ends in one has ended.
        return self.reading | made_with(self._data, self._encoder) | {"stops": stops}

    @property
    def _date(self) -> str | None:
        """The run's date, if its chat templates can write that."""
        tokenizer = self._encoder.tokenizer
        is_read = any("strftime_now" in source for source in tokenizer.chat_templates.values())
        return tokenizer.date.isoformat() if is_read else None

    def _holds_conversations(self) -> bool:
        return not self.hold_ids and "messages" in next(self.examples(), {})

    @functools.cached_property
    def _stamps(self) -> list[cache.FileStamp]:
        return _stamps_of(self._files.paths())

    def _writer(self, folder: epath.Path) -> StoreWriter:
        files = [(epath.Path(stamp.path), stamp.size) for stamp in self._stamps]
        record = made_with(self._data, self._encoder)
        return StoreWriter(folder, files, self._files.examples, self._tokenise, record)

    def _tokenise(self, examples: list[Example]) -> list[Example]:
        """Pairs as the model reads them, and texts in their frames but not yet cut."""
        tokenizer = self._encoder.tokenizer
        if "targets" in examples[0] and self.hold_ids:
            return [{name: x[name] for name in x if name != "text"} for x in examples]
        if "messages" in examples[0]:
            return self._encoder.objective.from_conversations(examples, tokenizer)
        if "targets" in examples[0]:
            return self._encoder.objective.from_pairs(examples, tokenizer)
        texts = [example["text"] for example in examples]
        documents = texts if self.hold_ids else tokenizer.encode(texts)
        return [{"text": framed_text(list(ids), tokenizer)} for ids in documents if ids]
