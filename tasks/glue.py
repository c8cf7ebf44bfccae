"""GLUE (Wang et al., 2019) as pairs, worded as T5 was trained on them: `glue_sst2` and so on.

The mixture `glue` has them all, in proportion to their sizes.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import seqio
import tensorflow as tf
from scipy import stats
from sklearn import metrics as sklearn_metrics

from meshtrain.data.metrics import accuracy

_PAIR = ("sentence1", "sentence2")
# Each task's text fields and its labels. STS-B has a score from 0 to 5 instead.
_TASKS: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "cola": (["sentence"], ["unacceptable", "acceptable"]),
    "sst2": (["sentence"], ["negative", "positive"]),
    "mrpc": (_PAIR, ["not_equivalent", "equivalent"]),
    "qqp": (["question1", "question2"], ["not_duplicate", "duplicate"]),
    "stsb": (_PAIR, []),
    "mnli": (["hypothesis", "premise"], ["entailment", "neutral", "contradiction"]),
    "qnli": (["question", "sentence"], ["entailment", "not_entailment"]),
    "rte": (_PAIR, ["entailment", "not_entailment"]),
    "wnli": (_PAIR, ["not_entailment", "entailment"]),
}


@seqio.map_over_dataset
def as_pair(example: Mapping[str, tf.Tensor], name: str) -> dict[str, tf.Tensor]:
    fields, labels = _TASKS[name]
    parts = [part for field in fields for part in (f"{field}:", example[field])]
    if labels:
        targets = tf.gather(labels, example["label"])
    else:
        targets = tf.as_string(tf.round(example["label"] * 5) / 5, precision=1)
    return {"inputs": tf.strings.join([name, *parts], " "), "targets": targets}


def matthews(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    return {
        "matthews": sklearn_metrics.matthews_corrcoef(targets, [p.strip() for p in predictions])
    }


def f1(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    truth, guesses = (
        [t.strip() in ("equivalent", "duplicate") for t in ts] for ts in (targets, predictions)
    )
    return {"f1": sklearn_metrics.f1_score(truth, guesses, zero_division=0)}


def correlations(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """Text that is not a number counts as -1, below every true score."""
    truth, guesses = (
        [float(t) if t.strip().replace(".", "", 1).isdecimal() else -1.0 for t in texts]
        for texts in (targets, predictions)
    )
    if np.ptp(guesses) == 0:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": stats.pearsonr(truth, guesses)[0],
        "spearman": stats.spearmanr(truth, guesses)[0],
    }


_METRICS = {
    "cola": [accuracy, matthews],
    "mrpc": [accuracy, f1],
    "qqp": [accuracy, f1],
    "stsb": [correlations],
}

for _name in _TASKS:
    _validation = "validation_matched" if _name == "mnli" else "validation"
    seqio.TaskRegistry.add(
        f"glue_{_name}",
        seqio.TfdsDataSource(
            f"glue/{_name}:2.0.0", splits={"train": "train", "validation": _validation}
        ),
        output_features={},
        preprocessors=[functools.partial(as_pair, name=_name)],
        metric_fns=_METRICS.get(_name, [accuracy]),
    )
seqio.MixtureRegistry.add(
    "glue",
    [f"glue_{name}" for name in _TASKS],
    default_rate=lambda task: task.num_input_examples("train"),
)
