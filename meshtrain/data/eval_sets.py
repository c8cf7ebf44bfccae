"""The examples that a run evaluates on, and their metrics."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshtrain.data.files.example_files import batched
from meshtrain.data.files.formats import Example
from meshtrain.data.files.records import Records
from meshtrain.data.settings import Data
from meshtrain.data.text.encoding import Encoder
from meshtrain.language.errors import UserError

_EXAMPLES_ENCODED_AT_ONCE = 128


@dataclasses.dataclass(frozen=True)
class EvalSet:
    """The evaluation data of one task, or of `EVAL_FILE`.

    Attributes:
        name: What the results are reported under.
        originals: The examples as the task gave them.
        examples: The examples as the model reads them. A long text has become several.
        predict_metrics: Functions of (targets, predictions), as in seqio.
        score_metrics: Functions of (targets, scores), as in seqio.
        postprocess: The task's postprocessor, for each target and prediction before the metrics.
    """

    name: str
    originals: Sequence[Example]
    examples: Sequence[Example]
    predict_metrics: Sequence[Callable[..., Any]] = ()
    score_metrics: Sequence[Callable[..., Any]] = ()
    postprocess: Callable[..., Any] = lambda output, **_: output


def read_eval_sets(
    tasks: Mapping[str, Any], data: Data, encoder: Encoder, seed: int
) -> list[EvalSet]:
    """Reads and encodes the evaluation split of each `seqio.Task`, into the temporary folder."""
    from meshtrain.data.tf.seqio_tasks import examples_of

    rng, limit = np.random.default_rng(seed), data.max_eval_examples
    eval_sets = []
    for name, task in tasks.items():
        whole_split = examples_of(task, data.eval_split, encoder.lengths, seed)
        originals = Records(itertools.islice(whole_split, limit))
        # The limit applies again, since a long text gives several examples.
        examples = Records(itertools.islice(_encoded(originals, encoder, rng), limit))
        if not examples:
            raise UserError(f"{name} has no examples to evaluate on")
        predict_metrics, score_metrics = task.predict_metric_fns, task.score_metric_fns
        if len(predict_metrics) + len(score_metrics) < len(task.metric_objs):
            raise UserError(
                f"the metrics of {name} must be functions of (targets, predictions) or of "
                "(targets, scores)"
            )
        eval_sets.append(
            EvalSet(name, originals, examples, predict_metrics, score_metrics, task.postprocess_fn)
        )
    return eval_sets


def _encoded(
    examples: Iterable[Example], encoder: Encoder, rng: np.random.Generator
) -> Iterator[Example]:
    for chunk in batched(examples, _EXAMPLES_ENCODED_AT_ONCE):
        yield from encoder.encode(chunk, rng)
