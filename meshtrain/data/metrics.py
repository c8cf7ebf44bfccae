"""Metrics over a whole evaluation set: `accuracy`, `bleu` and `auc`.

Each is in seqio's form: it takes all the targets and all the predictions, in the same order, and
returns its values by name. Name them in gin, as in `METRICS = [@accuracy, @bleu]`, or give them to
a seqio task as its `metric_fns`.
"""

from collections.abc import Sequence
from typing import Any

import gin


@gin.register
def accuracy(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The fraction of predictions that equal their targets, as `accuracy`.

    They are compared as text, without the spaces at their ends.

    >>> accuracy(["yes", "no"], [" yes", "yes"])
    {'accuracy': 0.5}
    """
    pairs = zip(targets, predictions, strict=True)
    matches = [str(target).strip() == str(prediction).strip() for target, prediction in pairs]
    return {"accuracy": matches.count(True) / len(targets)}


@gin.register
def bleu(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """The whole set's BLEU score, from 0 to 100, as `bleu`: sacreBLEU with its default settings.

    Args:
        targets: One reference text for each prediction.
        predictions: The model's texts, not tokenised.
    """
    import sacrebleu

    return {"bleu": sacrebleu.corpus_bleu(predictions, [targets], force=True).score}


@gin.register
def auc(targets: Sequence[int], predictions: Sequence[float]) -> dict[str, float]:
    """The area under the ROC curve, from 0 to 1, as `auc`. With only one class, nothing.

    Args:
        targets: Each example's class, 0 or 1.
        predictions: Each example's score for class 1, such as its probability.
    """
    from sklearn.metrics import roc_auc_score

    if len(set(targets)) < 2:
        return {}
    return {"auc": roc_auc_score(targets, predictions)}
