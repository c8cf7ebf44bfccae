"""The `inspect_data` mode: the training examples as the model will see them."""

from collections.abc import Iterator

import numpy as np

from meshtrain.data.rows import packing
from meshtrain.data.rows.trimming import trimmed
from meshtrain.data.text.documents import DOCUMENT, Example
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.features import word_features
from meshtrain.modes.job import Job

_SAMPLE_SIZE = 1000
_SHOWN = 5


def main(job: Job) -> None:
    run = job.ready_run(training=False)
    run.corpus.check_files(training=True)
    encoder = run.corpus.encoder
    examples, rows = run.corpus.dataset.sample(_SAMPLE_SIZE, run.data_batch_size)
    for number, example in enumerate(examples[:_SHOWN], 1):
        print(f"example {number}")
        for name, text in _fields(encoder, example):
            print(f"  {name}: {text}")
    row_count = packing.row_count(rows)
    print(f"\nThe stream's first {len(examples)} examples in {row_count} rows, epoch after epoch")
    for name, feature in encoder.token_features.items():
        lengths = np.array([packing.token_count(example, name, feature) for example in examples])
        print(
            f"{name}: rows of {feature.length.size}; lengths min {lengths.min()}, "
            f"median {np.median(lengths):.0f}, mean {lengths.mean():.1f}, max {lengths.max()}; "
            f"{np.mean(lengths > feature.length.size):.1%} truncated; "
            f"packing efficiency {np.mean(rows[f'{name}_segments'] > 0):.1%}"
        )
    run.corpus.warn()


def _fields(encoder: Encoder, example: Example) -> Iterator[tuple[str, str]]:
    """An example as the model gets it, which is after any trimming."""
    features, token_ids = encoder.token_features, encoder.token_ids
    if query := example.get(DOCUMENT):
        ((name, feature),) = features.items()
        yield name, _shown(encoder, name, trimmed(example, name, feature, token_ids).ids)
        yield from ((column, f"{value!r:.200}") for column, value in query.columns.items())
        return
    for name in encoder.features:
        if name not in features:
            yield name, _shown(encoder, name, example.get(name))
            continue
        ids, marks = trimmed(example, name, features[name], token_ids)
        if (prefix := features[name].prefix) and prefix in example:
            yield prefix, _shown(encoder, prefix, ids[marks])
            yield name, _shown(encoder, name, ids[~marks])
        else:
            yield name, _shown(encoder, name, ids)
        if prefix:
            marks[:1] = True  # Nothing comes before the first token, to predict it from.
            yield "trained", repr(_with_trained_marked(encoder.tokenizer, ids, ~marks))
        if features[name].holds_words:
            yield f"{name} ids" if len(features) > 1 else "ids", " ".join(map(str, ids))
        if features[name].has_pairs:
            yield "token types", " ".join(str(int(mark)) for mark in marks)


def _with_trained_marked(vocabulary: Vocabulary, ids: np.ndarray, is_trained: np.ndarray) -> str:
    """The text, with ⟦ and ⟧ around each run of tokens that the loss covers."""
    edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False))
    text = vocabulary.decode(ids.tolist(), keep_special=True)
    for number, edge in reversed(list(enumerate(edges))):
        place = len(vocabulary.decode(ids[:edge].tolist(), keep_special=True))
        text = text[:place] + "⟦⟧"[number % 2] + text[place:]
    return text


def _shown(encoder: Encoder, name: str, value: object) -> str:
    """Tokens as their text, a few numbers as they are, and a larger array by its range."""
    array = np.asarray(value)
    if name in word_features(encoder.features):
        text = encoder.tokenizer.decode(array.ravel().tolist(), keep_special=True)
        return f"{text!r} ({array.size} tokens)"
    if array.size <= _SHOWN:
        return str(array.tolist())
    return f"{array.dtype}{list(array.shape)} from {array.min():g} to {array.max():g}"
