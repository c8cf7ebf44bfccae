"""Tells the user what tokenising and trimming take from their text."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.data.rows.packing import is_truncated
from meshtrain.data.rows.trimming import which_end_goes
from meshtrain.data.text.encoding import Encoder, word_features

logger = logging.getLogger(__name__)


class Damage(NamedTuple):
    """Of some examples, how many are too long for a row, and how many hold an unknown token."""

    name: str
    examples: int
    cut: int
    with_unknown: int
    unlearnable: int = 0  # They have no token to learn, and are left out.


def damage_to(name: str, examples: Sequence[Example], encoder: Encoder) -> Damage:
    """Counts it in tokenised examples."""
    words, unknown = word_features(encoder.features), encoder.tokenizer.unknown
    cut = sum(is_truncated(example, encoder.features) for example in examples)
    with_unknown = sum(any(unknown in np.ravel(x.get(w, ())) for w in words) for x in examples)
    return Damage(name, len(examples), cut, with_unknown)


def nothing_to_learn(count: int, total: int, source: str) -> str:
    return (
        f"{count:,} of {total:,} conversations of {source} have nothing left to learn, since their "
        "replies lie beyond a row's end or were dropped. To keep longer ones, raise "
        "TASK_FEATURE_LENGTHS."
    )


def warn_of(damage: Damage, encoder: Encoder) -> None:
    def share(count: int) -> str:
        return f"{count:,} of {damage.examples:,} examples ({count / damage.examples:.1%})"

    if damage.unlearnable:
        logger.warning(nothing_to_learn(damage.unlearnable, damage.examples, damage.name))
    if damage.cut:
        features = {name: x for name, x in encoder.token_features.items() if x.holds_words}
        lengths = {name: feature.length.size for name, feature in features.items()}
        logger.warning(
            f"{share(damage.cut)} of {damage.name} are longer than a row, {lengths}, and are cut. "
            f"{which_end_goes(next(iter(features.values())))} To keep them whole, raise "
            "TASK_FEATURE_LENGTHS."
        )
    if damage.with_unknown:
        logger.warning(
            f"{share(damage.with_unknown)} of {damage.name} hold unknown tokens. The tokenizer "
            "cannot spell some of their characters, so the model can neither read nor write those."
        )
