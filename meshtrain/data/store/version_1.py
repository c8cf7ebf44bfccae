"""What a prepared folder of version 1 needs, beside the lifting of its records."""

import logging
import zlib

from meshtrain.data.store.hosts import Hosts
from meshtrain.data.store.recipe import fingerprint
from meshtrain.data.store.storage import damaged, read_verified
from meshtrain.data.store.tokens import LENGTHS, VOCABULARY_FOLDER, WORD, TokenStore, part_file
from meshtrain.data.text.documents import GIVEN
from meshtrain.data.text.tokenizer_files import load_vocabulary
from meshtrain.paths import ByteRange

logger = logging.getLogger(__name__)


def verify(store: TokenStore, hosts: Hosts) -> None:
    """It has no `.crc` files, but only a checksum for each part. So the hosts read all of it."""
    for part in store.parts[hosts.index :: hosts.count]:
        words = part.tokens | {LENGTHS: part.examples * len(store.fields)}
        ranges = [
            ByteRange(part_file(store.folder, part.name, suffix), 0, count * WORD.itemsize)
            for suffix, count in words.items()
            if count
        ]
        if zlib.crc32(b"".join(read_verified(ranges, [None] * len(ranges)))) != part.checksum:
            raise damaged(part_file(store.folder, part.name, "*"), "does not match its checksum")
    if GIVEN in store.fields:
        logger.warning(
            f"An earlier release prepared {store.folder}. It left out any tools and weights, "
            "and may not train the first tokens of a reply. Prepare the files again."
        )


def has_the_tokenizer(store: TokenStore, wanted: str) -> bool:
    """It has the `tokenizer.json` as it came, with no heed of the config beside it."""
    folder = store.folder / VOCABULARY_FOLDER
    return folder.exists() and fingerprint(load_vocabulary(folder)) == wanted
