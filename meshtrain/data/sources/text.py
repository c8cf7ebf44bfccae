"""Files of text, or TFRecord files of ids, whose store is made when it is first needed."""

import concurrent.futures
import datetime
import functools

from etils import epath

from meshtrain import upgrades
from meshtrain.data.sources.file_set import FileSet
from meshtrain.data.sources.prepared import SOURCES_FILE
from meshtrain.data.sources.source import OpenSource, Source
from meshtrain.data.sources.stores import open_store
from meshtrain.data.store import cache
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.store.recipe import Recipe, Settings, digest
from meshtrain.data.store.storage import anyone_can_read, make_private_folder, read_json, write_json
from meshtrain.data.store.tokens import MANIFEST_FILE, RECIPE_FILE, VOCABULARY_FOLDER, TokenStore
from meshtrain.data.store.writing import REQUESTS_AT_ONCE, StoreWriter
from meshtrain.data.text.documents import Conversation, Example, Preference, Record
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import framed_text
from meshtrain.data.text.tokenizer_files import saved_files
from meshtrain.language.errors import UserError, differences
from meshtrain.paths import real_path, write_bytes


class TextSource(Source):
    files: FileSet

    def __init__(self, files: FileSet, encoder: Encoder, cache_folder: epath.Path) -> None:
        self.name, self.files, self._encoder, self._cache = files.name, files, encoder, cache_folder

    @functools.cached_property
    def reading(self) -> tuple[object, ...]:
        """What decides the documents: the files as they are now, and how they are read."""
        return digest(self._stamps), Settings.of(self.files.format).model_dump(), self.files.kinds

    def open(self, hosts: Hosts) -> OpenSource:
        # Only conversations depend on the chat template, which may change with the date.
        folder = cache.entry(self._cache, self._recipe.model_dump(exclude={"chat", "date"}))
        is_made = (folder / MANIFEST_FILE).exists()
        first = None if is_made else next(self.files.records(), None)
        if isinstance(first.chosen if isinstance(first, Preference) else first, Conversation):
            folder = cache.entry(self._cache, self._recipe.model_dump())
        with cache.writing_to_cache(self._cache):
            cache.make_entry(folder)
            return self._written(folder, self._recipe, hosts)

    def prepare(self, folder: epath.Path, hosts: Hosts) -> OpenSource:
        """Makes or finishes the store in a folder of the user's, with its tokenizer beside it."""
        if hosts.index == 0:
            self._claim(folder)
        if hosts.index == 0 and not (folder / MANIFEST_FILE).exists():
            write_json(folder / SOURCES_FILE, list(map(real_path, self.files.paths)))
            for name, content in saved_files(self._encoder.tokenizer).items():
                write_bytes(folder / VOCABULARY_FOLDER / name, content)
        hosts.wait()
        if not (folder / RECIPE_FILE).exists():
            raise UserError(
                f"host {hosts.index} does not see the {folder} of host 0. Give every host one "
                "--output_dir, in a bucket or on a shared file system."
            )
        recipe = _recipe_in(folder)
        if recipe.date:  # It may have begun yesterday.
            self._encoder.tokenizer.date = datetime.date.fromisoformat(recipe.date)
        return self._written(folder, recipe, hosts)

    def _claim(self, folder: epath.Path) -> None:
        """Marks a folder as this recipe's. One that holds anything else is refused."""
        entries = [x.name for x in folder.iterdir() if x != folder] if folder.exists() else []
        if RECIPE_FILE not in entries:
            if any(not name.startswith(".") for name in entries):
                raise UserError(f"{folder} is not empty; remove it, or choose another --output_dir")
            if not all(map(anyone_can_read, self.files.paths)):
                make_private_folder(folder)
            write_json(folder / RECIPE_FILE, self._recipe.model_dump())
        saved, compared = _recipe_in(folder), Recipe.model_fields.keys() - {"date"}
        if saved.version == 1 and MANIFEST_FILE in entries:
            compared = {"files", "reading", "tokenizer"}
        before, now = (
            {x: getattr(each, x) for x in sorted(compared)} for each in (saved, self._recipe)
        )
        if changes := differences(before, now):
            raise UserError(
                f"{folder} was prepared from other files or settings, and is left as it is:\n"
                f"{changes}\nRemove it, or choose another --output_dir."
            )

    @functools.cached_property
    def _recipe(self) -> Recipe:
        encoder = self._encoder
        return Recipe.of(
            digest(self._stamps), self.files.format, encoder.objective, encoder.tokenizer
        )

    @functools.cached_property
    def _stamps(self) -> list[cache.FileStamp]:
        with concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(cache.stamp_of, self.files.paths))

    def _written(self, folder: epath.Path, recipe: Recipe, hosts: Hosts) -> OpenSource:
        sizes = [(epath.Path(stamp.path), stamp.size) for stamp in self._stamps]
        StoreWriter(folder, sizes, self.files.records, self._tokenise, recipe).write(hosts)
        return open_store(self.name, TokenStore(folder), self._encoder, hosts)

    def _tokenise(self, records: list[Record]) -> list[Example]:
        """Pairs as the model reads them, and texts in their frames but not yet cut."""
        examples, tokenizer = self._encoder.tokenise(records), self._encoder.tokenizer
        if "text" not in examples[0]:
            return examples
        return [{"text": framed_text(x["text"], tokenizer)} for x in examples if x["text"]]


def _recipe_in(folder: epath.Path) -> Recipe:
    return Recipe.model_validate(upgrades.store_recipe(read_json(folder / RECIPE_FILE)))
