"""The examples that a run evaluates on, and their metrics."""

import dataclasses
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from meshtrain.data.files.records import Records
from meshtrain.data.rows.truncation import nothing_to_learn
from meshtrain.data.settings import Data
from meshtrain.data.text.documents import Example, Pair, Query, Record, batched, marked_lengths
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.sliding_windows import encode_in_windows
from meshtrain.language.errors import UserError
from meshtrain.language.features import word_features

Metric = Callable[..., Any]

_RECORDS_ENCODED_AT_ONCE = 128
_TARGET_FIELDS = ("targets_pretokenized", "targets", "label")  # The first that is there counts.

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvalSet:
    """The evaluation data of one task, or of `EVAL_FILE`.

    Attributes:
        name: What the results are reported under.
        originals: What the task or the files gave.
        examples: What the model reads. A long text has become several.
        predict_metrics: Functions of (targets, predictions), as in seqio.
        score_metrics: Functions of (targets, scores), as in seqio.
        postprocess: The task's postprocessor, for each target and prediction before the metrics.
        as_record: From one of a task's `originals` to the document that it holds, if any.
    """

    name: str
    originals: Sequence[Any]
    examples: Sequence[Example]
    predict_metrics: Sequence[Metric] = ()
    score_metrics: Sequence[Metric] = ()
    postprocess: Callable[..., Any] = lambda output, **_: output
    as_record: Callable[[Any], Record] = lambda original: original

    def prompts(self, encoder: Encoder) -> Sequence[Example]:
        """The examples, with their answers taken out."""
        if (objective := encoder.objective) is None:
            return self.examples
        if not objective.answer:
            raise UserError(f"the metrics of {self.name} need a model that writes or classifies")
        records = list(map(self.as_record, self.originals))
        if isinstance(records[0], Pair):  # A token across its two texts would give the answer away.
            return [encoder.for_inference(pair, False, self.name) for pair in records]
        return [example | {objective.answer: []} for example in self.examples]

    def answers(self, encoder: Encoder) -> Iterator[Any]:
        """The right answers, in the form that a prediction has: a text or a label."""
        for original in self.originals:
            fields = original if isinstance(original, dict) else original._asdict()
            answer: Any = next((fields[name] for name in _TARGET_FIELDS if name in fields), None)
            if not isinstance(answer, str) and "targets" in word_features(encoder.features):
                ids = [i for i in np.ravel(answer) if i not in encoder.tokenizer.token_ids.stops]
                answer = encoder.tokenizer.decode(ids, keep_special=True)
            yield answer

    def predicted_texts(self) -> Iterator[str]:
        """The texts that a language model predicts, as they were before they were tokenised."""
        for original in self.originals:
            fields = original if isinstance(original, dict) else original._asdict()
            values = map(fields.get, ("text", "targets", "targets_pretokenized"))
            yield from (value for value in values if isinstance(value, str))


def read_eval_set(
    name: str,
    originals: Iterable[Any],
    data: Data,
    encoder: Encoder,
    rng: np.random.Generator,
    as_record: Callable[[Any], Record] = lambda original: original,
) -> EvalSet:
    """Reads and encodes a set into the temporary folder. It has no metrics yet."""

    def encoded(records: list[Record]) -> Iterable[Example]:
        if not data.eval_stride:
            return encoder.encode(records, rng)
        texts, length = encoder.tokenise(records), encoder.lengths["targets"]
        return encode_in_windows(texts, encoder.tokenizer, length, data.eval_stride)

    kept = Records(itertools.islice(originals, data.max_eval_examples))
    if kept and isinstance(kept[0], Query):
        columns = dict.fromkeys(name for query in kept for name in query.columns)
        kept = Records(query.with_columns(columns) for query in kept)
    chunks = map(encoded, batched(map(as_record, kept), _RECORDS_ENCODED_AT_ONCE))
    # The limit applies again, since a long text gives several examples.
    examples = Records(
        itertools.islice(itertools.chain.from_iterable(chunks), data.max_eval_examples)
    )
    if not examples:
        raise UserError(f"{name} has no examples to evaluate on")
    return EvalSet(name, kept, examples, as_record=as_record)


def with_metrics(eval_set: EvalSet, metrics: Sequence[Metric]) -> EvalSet:
    """Gives a set its `METRICS`. Only pairs and arrays have a use for them."""
    if not isinstance(eval_set.originals[0], Pair | dict):
        return eval_set
    by_input: dict[str, list[Metric]] = {"predictions": [], "scores": []}
    for metric in metrics:
        parameters = inspect.signature(metric).parameters.values()
        required = [x.name for x in parameters if x.default is x.empty]
        if required not in (["targets", "predictions"], ["targets", "scores"]):
            raise unknown_metric_error(eval_set.name)
        by_input[required[1]].append(metric)
    return dataclasses.replace(
        eval_set, predict_metrics=by_input["predictions"], score_metrics=by_input["scores"]
    )


def check_has_targets(eval_set: EvalSet, encoder: Encoder, may_refuse: bool) -> None:
    """Counts the examples with no token to predict, and refuses a set of only those."""
    if marks := marked_lengths(encoder.lengths, eval_set.examples[0]).items():
        count = sum(any(all(x[name][1:room]) for name, room in marks) for x in eval_set.examples)
        message = nothing_to_learn(count, len(eval_set.examples), eval_set.name)
        if count == len(eval_set.examples) and may_refuse:
            raise UserError(message)
        if count:
            logger.warning(message)


def unknown_metric_error(name: str) -> UserError:
    return UserError(
        f"the metrics of {name} must be functions of (targets, predictions) or of (targets, scores)"
    )
