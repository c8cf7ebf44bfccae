"""Metrics over a whole evaluation set, in seqio's form."""

from collections.abc import Sequence
from typing import Any

import gin


@gin.register
def accuracy(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The fraction of predictions that equal their targets, spaces at the ends apart."""
    pairs = zip(targets, predictions, strict=True)
    return {"accuracy": sum(str(a).strip() == str(b).strip() for a, b in pairs) / len(targets)}


@gin.register
def bleu(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """sacreBLEU with its default settings, from 0 to 100."""
    import sacrebleu

    return {"bleu": sacrebleu.corpus_bleu(predictions, [targets], force=True).score}


@gin.register
def auc(targets: Sequence[int], predictions: Sequence[float]) -> dict[str, float]:
    """The area under the ROC curve, as a fraction. With only one class there is none."""
    from sklearn.metrics import roc_auc_score

    return {"auc": roc_auc_score(targets, predictions)} if len(set(targets)) > 1 else {}
