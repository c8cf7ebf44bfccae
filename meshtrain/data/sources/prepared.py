"""A folder that `--mode=prepare` wrote."""

import functools
from typing import Any

from etils import epath

from meshtrain.data.files.formats import FileFormat
from meshtrain.data.sources.source import OpenSource, Source
from meshtrain.data.sources.stores import open_store
from meshtrain.data.store import cache, version_1
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.store.recipe import Recipe, Settings
from meshtrain.data.store.storage import read_json
from meshtrain.data.store.tokens import MANIFEST_FILE, RECIPE_FILE, VOCABULARY_FOLDER, TokenStore
from meshtrain.data.text.documents import GIVEN
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.tokenizer_files import load_vocabulary
from meshtrain.data.text.vocabulary import Numerals, Vocabulary
from meshtrain.language.errors import UserError, differences

SOURCES_FILE = "meshtrain-sources.json"  # The real path of each file that was read.
_MACROS = {"encoding": "FILE_ENCODING", "unit": "TEXT_UNIT"}  # The others are a field's name.


def is_prepared(name: str) -> bool:
    """Whether this names a store, finished or not."""
    try:
        return any((epath.Path(name) / file).exists() for file in (MANIFEST_FILE, RECIPE_FILE))
    except OSError:  # It is then looked for as files, and the fault is explained there.
        return False


def prepared_from(folder: str) -> list[str]:
    """The files that `--mode=prepare` made this folder from, if it has kept their names."""
    path = epath.Path(folder) / SOURCES_FILE
    return read_json(path) if path.exists() else []


class PreparedFolder(Source):
    def __init__(
        self, folder: str, file_format: FileFormat, encoder: Encoder, cache_folder: epath.Path
    ) -> None:
        self.name, self._folder = folder, epath.Path(folder)
        self._format, self._encoder, self._cache = file_format, encoder, cache_folder

    @functools.cached_property
    def store(self) -> TokenStore:
        if not (self._folder / MANIFEST_FILE).exists():
            raise UserError(
                f"TRAIN_FILE names {self._folder}, which --mode=prepare has not finished. Run that "
                "command again, and it goes on from where it stopped."
            )
        return TokenStore(self._folder)

    def vocabulary(self) -> Vocabulary:
        if (self._folder / VOCABULARY_FOLDER).exists():
            return load_vocabulary(self._folder / VOCABULARY_FOLDER, is_a_copy=True)
        return Numerals(self.store.recipe.vocabulary_size)

    def open(self, hosts: Hosts) -> OpenSource:
        """Refuses a store that does not hold what this run would have made of the files."""
        store, encoder = self.store, self._encoder
        saved, now = store.recipe, Recipe.of("", self._format, encoder.objective, encoder.tokenizer)
        if now.tokenizer != saved.tokenizer and not version_1.has_the_tokenizer(
            store, now.tokenizer
        ):
            raise UserError(
                f"{self._folder} was prepared with another tokenizer than this run's, so its ids "
                "mean other tokens. Prepare the files again with this run's VOCABULARY or "
                "PRETRAINED. A run with neither takes the tokenizer of its first prepared folder, "
                f"so to mix folders, prepare the others with VOCABULARY=FIRST/{VOCABULARY_FOLDER}."
            )
        if store.fields != ["text"]:
            self._refuse_changes(_of_pairs(saved), _of_pairs(now))
        if any(field.endswith(GIVEN) for field in store.fields):
            self._refuse_changes(saved.chat, {name: now.chat[name] for name in saved.chat})
        if saved.version == 1:
            version_1.verify(store, hosts)
        with cache.writing_to_cache(self._cache):
            return open_store(self.name, store, encoder, hosts, self._cache)

    def check_settings(self, has_other_readers: bool) -> None:
        """Refuses a setting for reading files that is set, and that these were not read with.

        Args:
            has_other_readers: Whether the run also has raw files, which the setting may be for.
        """
        saved, now = self.store.recipe.reading.fields, Settings.of(self._format).fields
        names = {x: _MACROS.get(x, x.upper()) for x in now if x in saved or not has_other_readers}
        self._refuse_changes(
            {macro: repr(saved[x]) if x in saved else "unset" for x, macro in names.items()},
            {macro: repr(now[x]) for x, macro in names.items()},
        )

    def _refuse_changes(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        if changes := differences(before, now, ("as prepared", "now")):
            raise UserError(
                f"the examples in {self._folder} were prepared with other settings:\n{changes}\n"
                "Go back to those, or prepare the files again with these."
            )


def _of_pairs(recipe: Recipe) -> dict[str, Any]:
    prefix = recipe.reading.fields.get("inputs_prefix", "")
    return {"objective": recipe.objective, "INPUTS_PREFIX": repr(prefix)}
