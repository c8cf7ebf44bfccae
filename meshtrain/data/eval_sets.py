"""The examples that a run evaluates on, and their metrics."""

import dataclasses
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshtrain.data.files.example_files import ExampleFiles, batched
from meshtrain.data.files.formats import GIVEN, Example
from meshtrain.data.files.records import Records
from meshtrain.data.settings import Data
from meshtrain.data.text.damage import nothing_to_learn
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.sliding_windows import encode_in_windows
from meshtrain.language.errors import UserError

_EXAMPLES_ENCODED_AT_ONCE = 128

logger = logging.getLogger(__name__)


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
    from meshtrain.data.seqio.tasks import examples_of

    rng = np.random.default_rng(seed)
    eval_sets = []
    for name, task in tasks.items():
        whole_split = examples_of(task, data.eval_split, encoder.lengths, seed)
        eval_set = _without_metrics(name, whole_split, data, encoder, rng)
        predict_metrics, score_metrics = task.predict_metric_fns, task.score_metric_fns
        if len(predict_metrics) + len(score_metrics) < len(task.metric_objs):
            raise _unknown_metric_error(name)
        eval_sets.append(
            dataclasses.replace(
                eval_set,
                predict_metrics=predict_metrics,
                score_metrics=score_metrics,
                postprocess=task.postprocess_fn,
            )
        )
    return eval_sets


def file_eval_set(files: ExampleFiles, data: Data, encoder: Encoder, seed: int) -> EvalSet:
    """The same for `EVAL_FILE`. Plain text, conversations and ids have no use for the `METRICS`."""
    paths = files.paths()
    name = ",".join(path.name for path in paths[:3])
    if len(paths) > 3:
        name += f" and {len(paths) - 3:,} more"
    examples = files.examples(paths)
    if files.hold_ids:
        examples = ({field: np.array(ids) for field, ids in x.items()} for x in examples)
    eval_set = _without_metrics(name, examples, data, encoder, np.random.default_rng(seed))
    if files.hold_ids or eval_set.originals[0].keys() & {"text", "messages"}:
        return eval_set
    by_input: dict[str, list[Callable[..., Any]]] = {"predictions": [], "scores": []}
    for metric in data.metrics:
        parameters = inspect.signature(metric).parameters.values()
        required = [x.name for x in parameters if x.default is x.empty]
        if required not in (["targets", "predictions"], ["targets", "scores"]):
            raise _unknown_metric_error(name)
        by_input[required[1]].append(metric)
    return dataclasses.replace(
        eval_set, predict_metrics=by_input["predictions"], score_metrics=by_input["scores"]
    )


def check_has_targets(eval_set: EvalSet, encoder: Encoder, may_refuse: bool) -> None:
    """Counts the conversations with no token to predict, and refuses a set of only those."""
    if GIVEN in eval_set.examples[0]:
        count = sum(all(x[GIVEN][1 : encoder.lengths["targets"]]) for x in eval_set.examples)
        message = nothing_to_learn(count, len(eval_set.examples), eval_set.name)
        if count == len(eval_set.examples) and may_refuse:
            raise UserError(message)
        if count:
            logger.warning(message)


def _without_metrics(
    name: str, whole: Iterable[Example], data: Data, encoder: Encoder, rng: np.random.Generator
) -> EvalSet:
    originals = Records(itertools.islice(whole, data.max_eval_examples))
    # The limit applies again, since a long text gives several examples.
    encoded = _encoded(originals, data, encoder, rng)
    examples = Records(itertools.islice(encoded, data.max_eval_examples))
    if not examples:
        raise UserError(f"{name} has no examples to evaluate on")
    return EvalSet(name, originals, examples)


def _unknown_metric_error(name: str) -> UserError:
    return UserError(
        f"the metrics of {name} must be functions of (targets, predictions) or of (targets, scores)"
    )


def _encoded(
    examples: Iterable[Example], data: Data, encoder: Encoder, rng: np.random.Generator
) -> Iterator[Example]:
    for chunk in batched(examples, _EXAMPLES_ENCODED_AT_ONCE):
        if data.eval_stride:
            length = encoder.lengths["targets"]
            yield from encode_in_windows(chunk, encoder.tokenizer, length, data.eval_stride)
        else:
            yield from encoder.encode(chunk, rng)
