"""Metrics over a whole evaluation set, such as `accuracy` and `bleu`.

Each is in seqio's form: it takes all the targets and all the predictions, in the same order, and
returns its values by name. Name them in gin, as in `METRICS = [@accuracy, @bleu]`, or give them to
a seqio task as its `metric_fns`.
"""

import contextlib
import logging
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import gin

_CHINESE = re.compile("[\u4e00-\u9fff]")
_OTHER_UNSPACED = re.compile("[\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff]")  # Thai to Japanese.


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
def bleu(
    targets: Sequence[str],
    predictions: Sequence[str],
    tokenize: Literal["13a", "intl", "zh", "char", "none"] | None = None,
) -> dict[str, float]:
    """The whole set's BLEU score, from 0 to 100, as `bleu`: by sacreBLEU.

    Args:
        targets: One reference text for each prediction.
        predictions: The model's texts, not tokenised.
        tokenize: How sacreBLEU finds words. By default it is `13a`, but `zh` if the targets are
            Chinese, and `char` if they are in another script that has no spaces.
    """
    import sacrebleu

    tokenizer = tokenize or _tokenizer_for("".join(targets))
    score = sacrebleu.corpus_bleu(predictions, [targets], force=True, tokenize=tokenizer).score
    return {"bleu": score}


def _tokenizer_for(text: str) -> str:
    letters = sum(map(str.isalpha, text))
    if len(_OTHER_UNSPACED.findall(text)) > letters / 5:
        return "char"
    return "zh" if len(_CHINESE.findall(text)) > letters / 5 else "13a"


@gin.register
def f1(
    targets: Sequence[Any], predictions: Sequence[Any], positive: str | int = 1
) -> dict[str, float]:
    """The F1 score of the class `positive`, from 0 to 1, as `f1`: MRPC's and QQP's metric.

    If no target is of that class there is no such score, and nothing is returned.

    Args:
        positive: The label of the positive class.
    """
    from sklearn.metrics import f1_score

    truth, guesses = ([x == str(positive) for x in _texts(xs)] for xs in (targets, predictions))
    if not any(truth):
        logging.getLogger(__name__).warning("No target is %r; set f1.positive.", positive)
        return {}
    return {"f1": f1_score(truth, guesses, zero_division=0)}


@gin.register
def matthews(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The Matthews correlation coefficient, from -1 to 1, as `matthews`: CoLA's metric."""
    from sklearn.metrics import matthews_corrcoef

    return {"matthews": matthews_corrcoef(_texts(targets), _texts(predictions))}


@gin.register
def correlations(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The correlations `pearson` and `spearman` of scores: STS-B's metrics.

    Constant predictions get 0. A text that is no number counts as -1, below all of STS-B's scores.
    """
    from scipy import stats

    truth, guesses = list(map(_as_score, targets)), list(map(_as_score, predictions))
    if len(set(guesses)) < 2:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": stats.pearsonr(truth, guesses)[0],
        "spearman": stats.spearmanr(truth, guesses)[0],
    }


def _texts(values: Sequence[Any]) -> list[str]:
    return [str(value).strip() for value in values]


def _as_score(value: Any) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(score := float(value)):
            return score
    return -1.0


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
