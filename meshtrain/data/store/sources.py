"""One source of `TRAIN_FILE`, and its store: files to tokenise, or a folder that is prepared."""

import concurrent.futures
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.data.files.example_files import example_files
from meshtrain.data.files.formats import Example
from meshtrain.data.settings import Data
from meshtrain.data.source import Team
from meshtrain.data.store import cache
from meshtrain.data.store.storage import read_json, write_bytes, write_json
from meshtrain.data.store.tokens import MANIFEST_FILE, STORE_VERSION, TokenStore
from meshtrain.data.store.writing import REQUESTS_AT_ONCE, StoreWriter
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import framed_text
from meshtrain.data.text.tokenizer_files import load_vocabulary, saved_files
from meshtrain.data.text.vocabulary import Numerals, Vocabulary
from meshtrain.language.errors import UserError, differences

RECIPE_FILE = "meshtrain-recipe.json"  # The first file that `--mode=prepare` writes.
_VOCABULARY_FOLDER = "vocabulary"


def is_prepared(name: str) -> bool:
    """Whether this names a store, finished or not."""
    try:
        return any((epath.Path(name) / file).exists() for file in (MANIFEST_FILE, RECIPE_FILE))
    except OSError:  # It is then looked for as files, and the fault is explained there.
        return False


def is_prepared_from(folder: str, paths: Sequence[epath.Path]) -> bool:
    """Whether `--mode=prepare` made this folder from just these files, as they are now."""
    recipe = epath.Path(folder) / RECIPE_FILE
    return recipe.exists() and read_json(recipe)["files"] == cache.digest(_stamps_of(paths))


def _stamps_of(paths: Sequence[epath.Path]) -> list[cache.FileStamp]:
    with concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(cache.stamp_of, paths))


def made_with(data: Data, encoder: Encoder) -> dict[str, Any]:
    """What a store's manifest records of the run that made it."""
    return {
        "tokenizer": cache.fingerprint(encoder.tokenizer),
        "vocabulary_size": encoder.tokenizer.token_ids.size,
        "unknown": encoder.tokenizer.unknown,
        "pairs": {
            "objective": repr(encoder.objective),
            "INPUTS_PREFIX": repr(getattr(data.files, "inputs_prefix", "")),
            "chat template": cache.digest(encoder.tokenizer.chat_template),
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
            return load_vocabulary(self._folder / _VOCABULARY_FOLDER)
        return Numerals(self._store.made_with["vocabulary_size"])

    def store(self, cache_folder: epath.Path, team: Team) -> TokenStore:
        """The store, once it is seen to hold what this run would have made of the files."""
        saved, now = self._store.made_with, made_with(self._data, self._encoder)
        if saved["tokenizer"] != now["tokenizer"]:
            raise UserError(
                f"{self._folder} was prepared with another tokenizer than this run's, so its ids "
                "mean other tokens. Prepare the files again with this run's VOCABULARY or "
                "PRETRAINED. A run with neither takes the tokenizer of its first prepared folder, "
                f"so to mix folders, prepare the others with VOCABULARY=FIRST/{_VOCABULARY_FOLDER}."
            )
        changes = differences(saved["pairs"], now["pairs"], ("as prepared", "now"))
        if changes and self._store.fields != ["text"]:
            raise UserError(
                f"the pairs in {self._folder} were prepared with other settings:\n{changes}\n"
                "Go back to those, or prepare the files again with these."
            )
        return self._store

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
        folder = cache_folder / cache.digest(self._recipe)
        with cache.writing_to_cache(cache_folder):
            self._writer(folder).write(team)
        return TokenStore(folder)

    def prepare(self, folder: epath.Path, team: Team) -> TokenStore:
        """Makes or finishes the store in a folder of the user's, with its tokenizer beside it."""
        if team.host == 0:
            self._claim(folder)
            for name, content in saved_files(self._encoder.tokenizer).items():
                write_bytes(folder / _VOCABULARY_FOLDER / name, content)
        team.wait()
        if not (folder / RECIPE_FILE).exists():
            raise UserError(
                f"host {team.host} does not see the {folder} of host 0. Give every host one "
                "--output_dir, in a bucket or on a shared file system."
            )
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
            write_json(folder / RECIPE_FILE, self._recipe)
        if changes := differences(read_json(folder / RECIPE_FILE), self._recipe):
            raise UserError(
                f"{folder} was prepared from other files or settings, and is left as it is:\n"
                f"{changes}\nRemove it, or choose another --output_dir."
            )

    @functools.cached_property
    def _recipe(self) -> dict[str, Any]:
        return self.reading | made_with(self._data, self._encoder)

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
