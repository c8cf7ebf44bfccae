"""The `inspect_data` mode: the training examples as the model will see them."""

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.data.text import packing
from meshtrain.language import UserError
from meshtrain.training.run.run import Run

_SAMPLE_SIZE = 1000
_SHOWN = 5


def inspect_data(run: Run) -> None:
    corpus, rng = run.corpus, np.random.default_rng(run.experiment.seed)
    corpus.check_files(training=True)
    reader = corpus.reader(index=0, shards=1, rows=run.experiment.batch_size)
    examples: list[Example] = []
    chunks = []
    while len(examples) < _SAMPLE_SIZE:
        chunk = corpus.encode(reader.read(rng), rng)
        if not chunk and not examples:
            raise UserError("the training data gives no examples; its texts are empty or too short")
        examples += chunk
        chunks.append(corpus.rows(chunk))

    for number, example in enumerate(examples[:_SHOWN], 1):
        print(f"example {number}")
        for name, value in example.items():
            print(f"  {name}: {_shown(run, name, value)}")
    rows = packing.join_rows(chunks)
    print(f"\n{len(examples)} examples in {packing.row_count(rows)} rows")
    for name, feature in packing.token_features(run.features).items():
        counts = np.array([packing.token_count(example, name, feature) for example in examples])
        print(
            f"{name}: rows of {feature.length.size}; lengths min {counts.min()}, "
            f"median {np.median(counts):.0f}, mean {counts.mean():.1f}, max {counts.max()}; "
            f"{np.mean(counts > feature.length.size):.1%} truncated; "
            f"packing efficiency {np.mean(rows[f'{name}_segments'] > 0):.1%}"
        )


def _shown(run: Run, name: str, value: object) -> str:
    array = np.asarray(value)
    if name in run.corpus.word_features:
        text = run.corpus.vocabulary.decode(array.ravel().tolist(), keep_special=True)
        return f"{text!r} ({array.size} tokens)"
    if array.size <= _SHOWN:
        return str(array.tolist())
    return f"{array.dtype}{list(array.shape)} from {array.min():g} to {array.max():g}"
