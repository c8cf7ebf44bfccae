"""From a store to its rows."""

from etils import epath

from meshtrain.data.rows import packed
from meshtrain.data.rows.stream import RowSet
from meshtrain.data.rows.windows import Windows
from meshtrain.data.sources.source import OpenSource
from meshtrain.data.store import cache
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.store.recipe import Settings, digest
from meshtrain.data.store.tokens import TokenStore
from meshtrain.data.text.encoding import Encoder
from meshtrain.language.features import row_arrays


def open_store(
    name: str, store: TokenStore, encoder: Encoder, hosts: Hosts, packings: epath.Path | None = None
) -> OpenSource:
    """Every host calls this.

    Args:
        packings: The cache for a packing that the store lacks. With None, it goes into the store.
    """
    rows: RowSet
    is_running_text = store.fields == ["text"] and encoder.text_objective.reads_running_text
    if is_running_text and encoder.packs and list(encoder.features) == ["targets"]:
        assert encoder.token_ids
        rows = Windows(store, encoder.token_features["targets"], encoder.token_ids)
    else:
        rows = packed.PackedRows(store, encoder, _packing(store, encoder, hosts, packings))
    holds_pairs = "inputs" in store.fields
    return OpenSource(name, rows, store.examples, store.checksum, store.findings, holds_pairs)


def _packing(
    store: TokenStore, encoder: Encoder, hosts: Hosts, cache_folder: epath.Path | None
) -> epath.Path:
    """The folder of the store's packing for these rows, which is made if it is missing."""
    content = store.checksum, store.examples, store.tokens, store.recipe.tokenizer
    shapes = {name: shape.sizes for name, (shape, _) in row_arrays(encoder.features).items()}
    objective = Settings.of(encoder.objective).model_dump()
    key = packed.VERSION, content, objective, shapes, encoder.lengths, encoder.packs
    folder = in_store = store.folder / "packings" / digest(key)
    if cache_folder and not (folder / packed.SUMMARY_FILE).exists():
        folder = cache.entry(cache_folder, key)

    def write_if_missing() -> None:
        if not (folder / packed.SUMMARY_FILE).exists():
            if folder != in_store:
                cache.make_entry(folder)
            packed.write_packing(store, encoder, folder)

    hosts.first_host_first(write_if_missing)
    return folder
