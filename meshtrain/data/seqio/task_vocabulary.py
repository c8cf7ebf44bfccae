"""A seqio task's own vocabulary, behind our interface. Importing this imports TensorFlow."""

from collections.abc import Collection, Sequence

import seqio

from meshtrain.data.seqio.errors import reading
from meshtrain.data.seqio.tasks import Provider
from meshtrain.data.text.vocabulary import MASK, SentencePiece, TokenisedApart
from meshtrain.language.errors import UserError
from meshtrain.language.features import TokenIds


class TaskVocabulary(TokenisedApart):
    """The vocabulary of a task or mixture that tokenises its own text.

    Args:
        features: The names of the features that the model reads as words. They must share it.
    """

    def __init__(self, provider: Provider, features: Collection[str]) -> None:
        feature = _representative_feature(provider, features)
        self._vocabulary = vocabulary = feature.vocabulary
        with reading(provider.name):  # These read the vocabulary's file.
            size = vocabulary.vocab_size
            sentencepiece_model = getattr(vocabulary, "sp_model", None)
        self._sentencepiece = SentencePiece(sentencepiece_model) if sentencepiece_model else None
        self.token_ids = TokenIds(size, eos=vocabulary.eos_id, mask=self.id_of(MASK))
        adds_eos = feature.add_eos and vocabulary.eos_id is not None
        self.suffix = [vocabulary.eos_id] if adds_eos else []
        self.ends_prompts = "inputs" in provider.output_features

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(self._vocabulary.encode(text)) for text in texts]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        if self._sentencepiece:
            return self._sentencepiece.decode(ids, keep_special)
        known = [int(token) for token in ids if token < self._vocabulary.vocab_size]
        return str(self._vocabulary.decode(known))

    def id_of(self, piece: str) -> int | None:
        return self._sentencepiece.id_of(piece) if self._sentencepiece else None

    def files(self) -> dict[str, bytes]:
        return self._sentencepiece.files() if self._sentencepiece else {}


def _representative_feature(provider: Provider, names: Collection[str]) -> seqio.Feature:
    """The first output feature with one of these names, once all are seen to share a vocabulary."""
    features = [
        feature
        for task in seqio.get_subtasks(provider)
        for name, feature in task.output_features.items()
        if name in names
    ]
    if not features:
        raise UserError(
            f"the task {provider.name} gives {sorted(provider.output_features)}, "
            f"but the model needs {sorted(names)}"
        )
    vocabulary = features[0].vocabulary
    for feature in features:
        # `is` comes first, since `!=` reads the vocabularies' files.
        if feature.vocabulary is not vocabulary and feature.vocabulary != vocabulary:
            raise UserError(f"the features of {provider.name} must share one vocabulary")
    return features[0]
