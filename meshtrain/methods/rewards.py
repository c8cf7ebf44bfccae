"""Calls the user's reward functions as TRL does, and refuses what is not a reward."""

import asyncio
import collections
import copy
import dataclasses
import functools
import inspect
import math
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from meshtrain.data.text.documents import ASSISTANT
from meshtrain.language import UserError
from meshtrain.methods.rollouts import Completion

Reward = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The part of transformers' that a reward may read."""

    global_step: int


def reward_names(rewards: Sequence[Reward]) -> list[str]:
    """Each function's own name. One that is listed twice gets a number."""
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for reward in rewards:
        name = getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


def scores(
    rewards: Sequence[Reward], completions: Sequence[Completion], step: int
) -> list[list[float | None]]:
    """For each function, its score of each completion; None where it does not apply."""
    named = zip(reward_names(rewards), rewards, strict=True)
    return [_checked(name, reward, completions, step) for name, reward in named]


def _checked(
    name: str, reward: Reward, completions: Sequence[Completion], step: int
) -> list[float | None]:
    try:
        values = _call(reward, completions, step)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        culprit = next((x for x in completions if _raises(reward, x, step)), None)
        cause = str(error).partition("\n  In call to configurable")[0]  # gin adds its own stack.
        raise UserError(
            f"the reward {name} raised {type(error).__name__} ({frame.filename}:{frame.lineno}) on "
            f"{_described(culprit) if culprit else _rows_of(completions)}: {cause}"
        ) from error
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or len(values) != len(completions):
        found = f"{len(values)} value(s)" if isinstance(values, Sequence) else f"{values!r:.60}"
        raise UserError(
            f"the reward {name} returned {found} for {len(completions)} completions, on "
            f"{_rows_of(completions)}. It must return a list with one for each."
        )
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise UserError(
                f"the reward {name} returned {value!r:.60} on {_described(completion)}. Return a "
                "finite number, or None where it does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _call(reward: Reward, completions: Sequence[Completion], step: int) -> Any:
    """A function that takes no `**kwargs` is given only what it names."""
    columns = dict.fromkeys(name for x in completions for name in x.prompt.columns)
    arguments: dict[str, Any] = {
        **{name: [x.prompt.columns.get(name) for x in completions] for name in columns},
        "prompts": [x.prompt.as_written for x in completions],
        "completions": [
            x.text
            if isinstance(x.prompt.as_written, str)
            else [{"role": ASSISTANT, "content": x.text}]
            for x in completions
        ],
        "completion_ids": [x.ids for x in completions],
        "trainer_state": TrainerState(step),
    }
    parameters = inspect.signature(reward).parameters
    if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        arguments = {name: x for name, x in arguments.items() if name in parameters}
    result = reward(**copy.deepcopy(arguments))
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a reward's client is bound to it. A notebook's thread has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _raises(reward: Reward, completion: Completion, step: int) -> bool:
    try:
        _call(reward, [completion], step)
    except Exception:
        return True
    return False


def _described(completion: Completion) -> str:
    return f"{completion.prompt.place}, with the completion {completion.text!r:.200}"


def _rows_of(completions: Sequence[Completion]) -> str:
    return f"the batch that starts with {completions[0].prompt.place}"
