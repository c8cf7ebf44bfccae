"""The `inspect_data` mode: the training examples as the model will see them."""

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.data.text import packing
from meshtrain.language import UserError
from meshtrain.modes.job import Job
from meshtrain.training.run.run import Run

_SAMPLE_SIZE = 1000
_SHOWN = 5


def main(job: Job) -> None:
    run = job.ready_run(training=False)
    run.corpus.check_files(training=True)
    examples, rows = _sample(run)
    for number, example in enumerate(examples[:_SHOWN], 1):
        print(f"example {number}")
        for name, value in example.items():
            print(f"  {name}: {_shown(run, name, value)}")
    print(f"\n{len(examples)} examples in {packing.row_count(rows)} rows")
    for name, feature in packing.token_features(run.features).items():
        lengths = np.array([packing.token_count(example, name, feature) for example in examples])
        print(
            f"{name}: rows of {feature.length.size}; lengths min {lengths.min()}, "
            f"median {np.median(lengths):.0f}, mean {lengths.mean():.1f}, max {lengths.max()}; "
            f"{np.mean(lengths > feature.length.size):.1%} truncated; "
            f"packing efficiency {np.mean(rows[f'{name}_segments'] > 0):.1%}"
        )


def _sample(run: Run) -> tuple[list[Example], packing.Rows]:
    """The first thousand or so tokenised examples, and the rows that they are packed into."""
    corpus, rng = run.corpus, np.random.default_rng(run.experiment.seed)
    reader = corpus.reader(index=0, shards=1, rows=run.experiment.batch_size)
    examples: list[Example] = []
    rows = []
    while len(examples) < _SAMPLE_SIZE:
        chunk = corpus.encode(reader.read(rng), rng)
        if not chunk and not examples:
            raise UserError("the training data gives no examples; its texts are empty or too short")
        examples += chunk
        rows.append(corpus.rows(chunk))
    return examples, packing.join_rows(rows)


def _shown(run: Run, name: str, value: object) -> str:
    """Tokens as their text, a few numbers as they are, and a larger array by its range."""
    array = np.asarray(value)
    if name in run.corpus.word_features:
        text = run.corpus.vocabulary.decode(array.ravel().tolist(), keep_special=True)
        return f"{text!r} ({array.size} tokens)"
    if array.size <= _SHOWN:
        return str(array.tolist())
    return f"{array.dtype}{list(array.shape)} from {array.min():g} to {array.max():g}"
