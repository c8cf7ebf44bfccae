"""Runs an lm-eval task on meshtrain and on lm-eval's transformers backend, to compare answers.

Usage: python benchmarks/beside_lm_eval.py MODEL TASK LIMIT
"""

import sys
import time

import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM

import meshtrain as mt

BATCH_SIZE = 8


def answers(name: str, model: object, task: str, limit: int) -> list[object]:
    start = time.perf_counter()
    found = lm_eval.simple_evaluate(model, tasks=[task], limit=limit, bootstrap_iters=0)
    ((task, samples),) = found["samples"].items()
    metrics = {key: x for key, x in found["results"][task].items() if isinstance(x, float)}
    print(f"{name}: {time.perf_counter() - start:.0f} s, {metrics}", flush=True)
    by_example = {sample["doc_id"]: sample["resps"] for sample in samples}
    return [answer for requests in by_example.values() for (answer,) in requests]


def main() -> None:
    name, task, limit = sys.argv[1], sys.argv[2], int(sys.argv[3])
    ours = answers("meshtrain", mt.load(name, EVAL_BATCH_SIZE=BATCH_SIZE), task, limit)
    backend = HFLM(name, device="cpu", dtype="float32", batch_size=BATCH_SIZE)
    theirs = answers("transformers", backend, task, limit)
    if isinstance(ours[0], str):
        print(f"{sum(x == y for x, y in zip(ours, theirs, strict=True))} of {len(ours)} are equal")
    else:
        print(
            f"{len(ours)} requests differ by at most {np.abs(np.subtract(ours, theirs)).max():.1e}"
        )


if __name__ == "__main__":
    main()
