"""GRPO against TRL, which is given the completions that we sampled."""

import collections
import math

import gin
import pytest
import trl

from tests.helpers import metrics, saved_steps, sentences, slow
from tests.methods.beside_trl import (
    SGD,
    THEIRS,
    assert_same_training,
    log_of,
    run_theirs,
    set_up,
)
from tests.pretrained.random_models import save_model

ROWS = [{"prompt": x, "word": w} for x, w in zip(sentences(2), ["cat", "tree"], strict=True)]
CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
BOTH_PROMPTS = SGD | {"BATCH_SIZE": 8, "NUM_SAMPLES": 4, "MAX_DECODE_LENGTH": 8}
BOTH_PROMPTS |= {"MICROBATCHES": 4}
BOTH_PROMPTS |= {"TASK_FEATURE_LENGTHS": {"targets": 16}, "REWARDS": "[@variety, @has_the_word]"}
GRPO = "--gin_file=configs/grpo.gin"
sampled = collections.defaultdict(list)  # By prompt, in order.


@gin.register
def variety(prompts, completion_ids, **_):
    for prompt, ids in zip(prompts, completion_ids, strict=True):
        sampled[str(prompt)].append(ids)
    return [len(set(ids)) / 4 for ids in completion_ids]


@gin.register
async def has_the_word(completions, word, **_):
    texts = [x if isinstance(x, str) else x[0]["content"] for x in completions]
    return [
        None if "dog" in text else float(x in text) for text, x in zip(texts, word, strict=True)
    ]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {}),
        slow(CHATS, {"beta": 0.3, "loss_type": "grpo", "reward_weights": [0.5, 2.0]}),
        slow(ROWS, {"num_iterations": 3, "epsilon": 0.02, "epsilon_high": 0.05, "beta": 0.1}),
        slow(ROWS, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        slow(ROWS, {"scale_rewards": "batch", "mask_truncated_completions": True}),
    ],
)
def test_ten_steps_are_trls(cli, monkeypatch, rows, options):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    given = set_up(rows)
    sampled.clear()
    cli(GRPO, **BOTH_PROMPTS, TEMPERATURE=1.5, **{f"GRPO.{k}": x for k, x in options.items()})
    ours, tokenizer = {k: list(x) for k, x in sampled.items()}, given["processing_class"]

    def ids_of(prompt):
        if isinstance(prompt, str):
            return tokenizer(prompt)["input_ids"]
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def replay(prompts, trainer):
        completions = [ours[str(prompt)].pop(0) for prompt in prompts]
        return {
            "prompt_ids": [*map(ids_of, prompts)],
            "completion_ids": completions,
            "logprobs": None,
        }

    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 8}
    given["processing_class"].pad_token = "</s>"  # TRL takes a last `<pad>` for an end.
    config = trl.GRPOConfig(**THEIRS, **sizes, **options, temperature=1.5)
    rewards = [variety, has_the_word]
    expected = run_theirs(
        trl.GRPOTrainer(**given, reward_funcs=rewards, args=config, rollout_func=replay)
    )
    assert not any(ours.values())
    assert_same_training(cli, expected)
    names = {"reward": "reward", "rewards/has_the_word": "rewards/has_the_word/mean"}
    names |= {"completion_length": "completions/mean_length", "entropy": "entropy"}
    names |= {"cut_short": "completions/clipped_ratio", "no_signal": "frac_reward_zero_std"}
    for name, their_name in names.items():
        assert metrics("run")[0][name] == pytest.approx(expected.rows[0][their_name], rel=1e-4), (
            name
        )
    if "epsilon" in options:
        assert max(row["clip_ratio"] for row in metrics("run")) > 0.1
    assert " -> '" in log_of("run")


@gin.register
def goes_wrong(prompts, trainer_state, how=""):
    rewards = [float(index % 2) for index in range(len(prompts))]
    if trainer_state.global_step < 2:
        return rewards
    if how == "raises":
        return [1 / (prompt != ROWS[1]["prompt"]) for prompt in prompts]
    if how == "NaN":
        return [math.nan if prompt == ROWS[1]["prompt"] else 0.0 for prompt in prompts]
    return rewards[1:]


@pytest.mark.slow
def test_a_faulty_reward_stops_the_run_after_a_save(cli):
    set_up(ROWS)
    faults = {
        "raises": ("goes_wrong raised ZeroDivisionError", "rows.jsonl:2"),
        "NaN": ("goes_wrong returned nan", "rows.jsonl:2"),
        "short": ("goes_wrong returned 7 value(s) for 8", "rows.jsonl:"),
    }
    for how, texts in faults.items():
        settings = BOTH_PROMPTS | {"REWARDS": "[@goes_wrong]", "goes_wrong.how": how}
        error = cli(GRPO, status=2, **settings).err
        assert all(text in error for text in texts), error
        assert saved_steps("run") == [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"BATCH_SIZE": 6}, "multiple of NUM_SAMPLES = 4"),
        ({"NUM_SAMPLES": 1}, "set NUM_SAMPLES above 1"),
        ({"REFERENCE_MODEL": "model"}, "set BETA above 0"),
        ({"GRPO.epsilon": 0.1}, "raise NUM_ITERATIONS"),
        ({"REWARD_WEIGHTS": [1.0]}, "one for each of the 2"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(cli, settings, message):
    save_model("model", "llama")
    assert message in cli(GRPO, status=2, **BOTH_PROMPTS | settings).err


def test_a_prompt_is_shown_with_its_columns(cli):
    set_up(CHATS[:1])
    printed = cli(GRPO, "--mode=inspect_data", **BOTH_PROMPTS).out
    assert f"prompt: 'old {ROWS[0]['prompt']} </s> big'" in printed
    assert "word: 'cat'" in printed
