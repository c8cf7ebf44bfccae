"""What a reward function is called with."""

import asyncio
import json

from meshtrain.data.text.documents import DOCUMENT, Pair, Query
from meshtrain.methods.rewards import scores
from meshtrain.methods.rollouts import Completion
from tests.helpers import make_run, sentences, write_lines
from tests.pretrained.random_models import save_model


def completions_of(queries):
    return [Completion(query, [1], "the", True) for query in queries]


def test_an_async_reward_may_keep_what_is_bound_to_its_loop():
    one_at_a_time = asyncio.Semaphore()

    async def ask():
        async with one_at_a_time:
            return await asyncio.sleep(0, 1)

    async def judge(completions):
        return await asyncio.gather(*(ask() for _ in completions))

    completions = completions_of([Query(Pair("the"), {}, "row 1")] * 2)
    assert [scores([judge], completions, step) for step in (0, 1)] == [[[1, 1]], [[1, 1]]]


def test_a_column_of_some_rows_is_none_for_the_others(tmp_path):
    def has_tests(tests):
        return [x is not None for x in tests]

    def write(name, *extras):
        rows = [{"prompt": x} | extra for x, extra in zip(sentences(9), extras, strict=False)]
        return write_lines(tmp_path / name, map(json.dumps, rows))

    save_model(tmp_path / "model", "llama")
    sums, code = {"answer": "3"}, {"tests": "pass"}
    run = make_run(
        "configs/grpo.gin",
        PRETRAINED=tmp_path / "model",
        REWARDS="[@accuracy]",
        MIXTURE_OR_TASK_NAME=None,
        TRAIN_FILE={write("sums.jsonl", sums): 1, write("code.jsonl", code): 1},
        EVAL_FILE=write("dev.jsonl", sums, code),
    )
    trained = run.corpus.stream(2, shards=1).read()[0][DOCUMENT]
    (eval_set,) = run.corpus.eval_sets()
    for queries in trained, [x[DOCUMENT] for x in eval_set.examples]:
        alone = [scores([has_tests], completions_of([x]), 0) for x in queries]
        assert sorted(alone) == [[[0]], [[1]]]
