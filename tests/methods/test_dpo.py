"""DPO against TRL."""

import json
import math
import pathlib

import pytest
import trl
from etils import epath

from meshtrain.data.files.post_training import PreferenceFiles
from meshtrain.data.text.documents import Pair, Preference
from tests.helpers import losses, make_experiment, metrics, sentences, slow, write_lines
from tests.methods.beside_trl import SGD, THEIRS, assert_same_training, run_theirs, set_up
from tests.pretrained.comparison import load
from tests.pretrained.random_models import save_model

TEXTS = [
    {"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"}
    for prompt, good, bad in zip(*(sentences(6, seed) for seed in range(3)), strict=True)
]
IMPLICIT = [{x: row["prompt"] + row[x] for x in ("chosen", "rejected")} for row in TEXTS]
CHATS = [
    {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": text.strip()}]
        for name, text in row.items()
    }
    for row in TEXTS
]
IMPLICIT_CHATS = [{x: row["prompt"] + row[x] for x in ("chosen", "rejected")} for row in CHATS]
# The six pairs pack into two rows, so each step has them all.
ALL_PAIRS = SGD | {"BATCH_SIZE": 2, "TASK_FEATURE_LENGTHS": {"targets": 64}}
DPO = "--gin_file=configs/dpo.gin"


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("rows", "ours", "theirs"),
    [
        (TEXTS, "[@SigmoidLoss()]", {}),
        slow(IMPLICIT, "[@IPOLoss()]", {"loss_type": ["ipo"], "beta": 2.0}),
        slow(CHATS, "[@SigmoidLoss(), @SupervisedLoss()]", {"loss_type": ["sigmoid", "sft"]}),
        slow(IMPLICIT_CHATS, "[@SigmoidLoss()]", {"loss_type": ["sigmoid_norm"], "beta": 0.5}),
    ],
)
def test_ten_steps_are_trls(cli, rows, ours, theirs):
    given = set_up(rows)
    config = trl.DPOConfig(**THEIRS, **theirs, per_device_train_batch_size=len(rows))
    expected = run_theirs(trl.DPOTrainer(**given, ref_model=load("lm", "model"), args=config))
    settings = {"PREFERENCE_LOSSES": ours, "BETA": config.beta}
    if "sigmoid_norm" in config.loss_type:
        settings["SigmoidLoss.length_normalized"] = True
    cli(DPO, **ALL_PAIRS, **settings)
    assert metrics("run")[0]["epoch"] == 1
    assert_same_training(cli, expected)
    margins = [row["rewards/margins"] for row in expected.rows]
    assert [row["margin"] for row in metrics("run")] == pytest.approx(margins, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_an_evaluation_against_a_named_reference_is_trls_mean_over_pairs(cli):
    given = set_up(TEXTS[:5])
    save_model("other", "gpt2")  # Its dropout must not act.
    config = trl.DPOConfig(**THEIRS)
    trainer = trl.DPOTrainer(**given, ref_model=load("lm", "other"), args=config)
    expected = trainer.evaluate(trainer.train_dataset)
    settings = {"PRETRAINED": "model", "REFERENCE_MODEL": "other", "EVAL_FILE": "rows.jsonl"}
    (row,) = cli(DPO, "--mode=eval", devices=2, **settings, EVAL_BATCH_SIZE=2).rows
    theirs = [expected[f"eval_{x}"] for x in ("loss", "rewards/accuracies", "rewards/margins")]
    assert [row["loss"], row["accuracy"], row["margin"]] == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_with_lora_the_reference_is_the_model_as_it_began(cli):
    set_up(TEXTS)
    lora = ALL_PAIRS | {"LORA_RANK": 2, "TRAIN_STEPS": 3, "LEARNING_RATE": 1.0}
    assert "the model without its adapters" in cli(DPO, **lora).err
    cli(DPO, **lora | {"MODEL_DIR": "named", "REFERENCE_MODEL": "model"})
    assert losses("run") == pytest.approx(losses("named"), rel=1e-5)
    assert losses("run")[0] == pytest.approx(math.log(2)) != losses("run")[1]

    # These adapters do not start at zero, so the reference keeps a copy of them.
    lora |= {"PRETRAINED": None, "INITIAL_CHECKPOINT_PATH": "run", "MODEL_DIR": "second"}
    cli("--gin_file=run/config.gin", **lora | {"TRAIN_STEPS": 2})
    cli("--model_dir=second", TRAIN_STEPS=3)
    cli("--gin_file=run/config.gin", **lora | {"MODEL_DIR": "third", "REFERENCE_MODEL": "run"})
    assert losses("second") == pytest.approx(losses("third"), rel=1e-5)
    assert losses("second")[0] == pytest.approx(math.log(2))


def test_with_lora_the_plan_has_no_second_model(cli):
    def variable_bytes(config, **settings):
        plan = {"HARDWARE": "h100-1", "MAX_PLAN_COMPILES": 0, "SLICE_DTYPE": "bfloat16"}
        cli(f"--gin_file=configs/{config}.gin", "--mode=plan", "--model_dir=p", **plan, **settings)
        plans = json.loads(pathlib.Path("p/plan.json").read_text())["plans"]
        return plans[0]["peak_bytes_by_kind"]["variables"]

    assert variable_bytes("dpo", LORA_RANK=2) == variable_bytes("lm", LORA_RANK=2)
    assert variable_bytes("dpo") == 2 * variable_bytes("lm")


def test_the_rate_is_trls_unless_it_is_set(tmp_path):
    def rate(**settings):
        return make_experiment("configs/dpo.gin", **settings).update.optimizer.schedule(7)

    save_model(tmp_path, "llama")
    found = rate(PRETRAINED=tmp_path), rate(LORA_RANK=2), rate(LEARNING_RATE=0.5)
    assert found == pytest.approx((1e-6, 1e-5, 0.5))


def read(tmp_path, row, **settings):
    path = epath.Path(write_lines(tmp_path / "a.jsonl", [json.dumps(row)]))
    (preference,) = PreferenceFiles(**settings).examples(path, True, True)
    return preference


def test_a_prompt_comes_from_a_template_or_from_the_common_start(tmp_path):
    expected = Preference(Pair("The sky is", " blue"), Pair("The sky is", " green"))
    assert read(tmp_path, {"chosen": "The sky is blue", "rejected": "The sky is green"}) == expected
    row = {"what": "sky", "chosen": " blue", "rejected": " green"}
    assert read(tmp_path, row, inputs_template="The {{ what }} is") == expected


@pytest.mark.parametrize("prompt", [TEXTS[0]["prompt"], CHATS[0]["prompt"], None])
def test_a_prompt_that_the_sides_repeat_is_read_once(tmp_path, prompt):
    assert read(tmp_path, IMPLICIT_CHATS[0] | {"prompt": prompt}) == read(tmp_path, CHATS[0])


SYSTEM = [{"role": "system", "content": "the"}]


@pytest.mark.parametrize(
    "row",
    [
        CHATS[0] | {"messages": CHATS[0]["prompt"]},
        CHATS[0] | {"messages": IMPLICIT_CHATS[0]["chosen"]},
        IMPLICIT_CHATS[0] | {"messages": IMPLICIT_CHATS[0]["rejected"]},
    ],
)
def test_a_prompt_may_be_in_messages(tmp_path, row):
    row = {name: x for name, x in row.items() if name != "prompt"}
    assert read(tmp_path, row) == read(tmp_path, CHATS[0])


def test_sides_may_repeat_only_the_end_of_their_prompt(tmp_path):
    prompt = {"prompt": SYSTEM + CHATS[0]["prompt"]}
    assert read(tmp_path, IMPLICIT_CHATS[0] | prompt) == read(tmp_path, CHATS[0] | prompt)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"problem": "the", "chosen": "cat", "rejected": "dog"}, {}, "the model would see none"),
        (CHATS[0] | {"prompt": None, "problem": "the"}, {}, "the model would see none"),
        (TEXTS[0] | {"b": "the"}, {"INPUTS_COLUMN": "prompt,b"}, "set INPUTS_TEMPLATE"),
        (TEXTS[0] | {"prompt": "the cat " * 40}, {}, "1 of 1 examples of TRAIN_FILE have nothing"),
    ],
)
def test_a_run_that_would_lose_its_prompts_or_its_replies_is_refused(cli, row, settings, message):
    set_up([{name: x for name, x in row.items() if x is not None}])
    assert message in cli(DPO, status=2, **ALL_PAIRS, **settings).err


def test_the_data_is_shown_and_an_unread_prompt_is_told(cli):
    set_up([IMPLICIT[0] | {"instruction": "the"}])
    printed = cli(DPO, "--mode=inspect_data", **ALL_PAIRS)
    assert f"{TEXTS[0]['prompt']}⟦{TEXTS[0]['rejected']} </s>⟧" in printed.out
    assert "1 of 1 rows have no `prompt`" in printed.err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "the", "chosen": " cat"}, "rows.jsonl:1: no field named 'rejected'"),
        ({"prompt": "the", "chosen": " cat", "rejected": None}, "rows.jsonl:1: 'rejected' must be"),
        (CHATS[0] | {"chosen": CHATS[1]["prompt"]}, "rows.jsonl:1: `chosen` has no message"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(cli, row, message):
    set_up([row])
    assert message in cli(DPO, status=2, **ALL_PAIRS).err
