"""`BENCHMARKS`: lm-eval's own tasks, as an `Evaluator`."""

import contextlib
import functools
import importlib.util
import io
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshtrain.language import UserError
from meshtrain.language.errors import suggest
from meshtrain.training.inference.harness import Harness, generative_model
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.journal import Row

SPLIT = "benchmark"
_SEED = 1234  # lm-eval's, for NumPy and for the examples in a prompt. Python's own gets 0.


class Benchmarks:
    """Making it fetches the tasks' data, so a run that cannot have it never starts.

    Args:
        names: Of tasks, groups and tags, or paths of task files.
        limit: The most examples of each task.
    """

    def __init__(self, model: LoadedModel, names: Sequence[str], limit: int | None) -> None:
        generative_model(model)
        if not importlib.util.find_spec("lm_eval"):
            raise UserError(
                "BENCHMARKS needs the package lm-eval; install meshtrain's `eval` extra"
            )
        self._model, self._limit = model, limit
        with _as_lm_evals_command():
            self._tasks = _loaded(names)

    def __call__(self, variables: Arrays, step: int) -> list[Row]:
        from lm_eval.evaluator import evaluate

        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(_SEED)
        with_our_log = functools.partial(contextlib.redirect_stderr, sys.stderr)
        harness = Harness(self._model, variables, with_our_log)
        with _as_lm_evals_command():
            found = evaluate(
                harness, self._tasks, self._limit, bootstrap_iters=0, log_samples=False
            )
        rows = [_row(name, result, step) for name, result in found["results"].items()]
        return [row for row in rows if float in map(type, row.values())]


def _loaded(names: Sequence[str]) -> dict[str, Any]:
    from lm_eval.tasks import TaskManager

    manager, tasks = TaskManager(), []
    for name in names:
        if name not in manager.all_tasks and not name.endswith(".yaml"):
            raise UserError(
                f"BENCHMARKS: lm-eval has no {name}. {suggest(name, manager.all_tasks)}"
            )
        try:
            loaded = manager.load(name)
        except Exception as error:  # A task runs code of its own.
            raise UserError(
                f"BENCHMARKS: {name} or its data cannot be loaded ({type(error).__name__}: {error})"
            ) from error
        tasks.append(loaded)
        for task in loaded["tasks"].values():
            if any(getattr(task, flag, False) for flag in ("UNSAFE_CODE", "MULTIMODAL")):
                raise UserError(f"BENCHMARKS: {name} runs what the model writes, or has images")
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
    return {
        key: {k: x for own in tasks for k, x in own[key].items()} for key in ("tasks", "groups")
    }


def _row(task: str, result: Mapping[str, Any], step: int) -> Row:
    """lm-eval follows a metric's name with that of its filter, which is mostly `none`."""
    metrics = {
        name.removesuffix(",none"): float(value)
        for name, value in result.items()
        if "," in name and isinstance(value, float | int | np.number)
    }
    counts = {"examples": result["sample_len"]} if "sample_len" in result else {}
    return {"step": step, "split": SPLIT, "task": task, **counts, **metrics}


@contextlib.contextmanager
def _as_lm_evals_command() -> Iterator[None]:
    """Some tasks draw from the global generators, and all hosts must make the same requests."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(_SEED)
    try:
        # Its progress bars would fill a log.
        with contextlib.redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
