"""Tells the user what tokenising and truncation take from their text."""

import logging
from typing import NamedTuple

from meshtrain.data.text.documents import SIDES
from meshtrain.language.features import Features, token_features

logger = logging.getLogger(__name__)


class Shortfall(NamedTuple):
    """Counts of examples that do not reach the model whole."""

    truncated: int = 0
    with_unknown: int = 0  # They hold the vocabulary's unknown token.
    unlearnable: int = 0  # They have no token to learn, and are left out.

    def warn(self, source: str, examples: int, features: Features) -> None:
        def share(count: int) -> str:
            return f"{count:,} of {examples:,} examples ({count / examples:.1%}) of {source}"

        if self.unlearnable:
            logger.warning(nothing_to_learn(self.unlearnable, examples, source))
        if self.truncated:
            words = {name: x for name, x in token_features(features).items() if x.holds_words}
            lengths = {name: feature.length.size for name, feature in words.items()}
            end = "A text loses its end."
            if any(feature.prefix for feature in words.values()):
                end = "Inputs lose their start. Targets and conversations lose their end."
            if SIDES[0] in words:
                end = "Each side loses its end."
            logger.warning(
                f"{share(self.truncated)} are longer than a row, {lengths}, and are cut. {end} "
                "To keep them whole, raise TASK_FEATURE_LENGTHS."
            )
        if self.with_unknown:
            logger.warning(
                f"{share(self.with_unknown)} hold unknown tokens. The tokenizer cannot spell some "
                "of their characters, so the model can neither read nor write those."
            )


def nothing_to_learn(count: int, total: int, source: str) -> str:
    return (
        f"{count:,} of {total:,} examples of {source} have nothing left to learn, since their "
        "replies lie beyond a row's end or were dropped. To keep longer ones, raise "
        "TASK_FEATURE_LENGTHS."
    )
