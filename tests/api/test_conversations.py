"""A small chat model with learned positions, whose turns end with text of several tokens."""

import json
import types

import pytest
import tokenizers

import meshtrain as mt
from tests.helpers import write_lines

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
REPLY = "the quick brown fox jumps over a lazy dog"


def said(role, text):
    return {"role": role, "content": text}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    letters = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    row = json.dumps({"messages": [said("user", "hi"), said("assistant", REPLY)]})
    settings = {"NUM_LAYERS": 1, "D_MODEL": 32, "D_FF": 32, "NUM_HEADS": 2, "BATCH_SIZE": 8}
    settings |= {"POSITIONS": "learned", "Transformer.max_positions": 128, "TRAIN_STEPS": 100}
    settings |= {"WARMUP_STEPS": 5, "LEARNING_RATE": 0.02, "VOCABULARY": str(folder)}
    settings["TRAIN_FILE"] = write_lines(folder / "chats.jsonl", [row] * 8)
    mt.train(["configs/lm.gin"], model_dir=str(folder / "run"), **settings)
    return mt.load(str(folder / "run"))


def test_a_long_prompt_does_not_cut_anothers_reply(model):
    assert model.predict([[said("user", "hi")], [said("user", "x" * 72)]])[0] == REPLY


def test_a_benchmark_gets_the_reply_without_the_end_of_its_turn(model):
    context = model.apply_chat_template([said("user", "hi")])
    request = types.SimpleNamespace(args=(context, {"until": ["\n"], "max_gen_toks": 64}))
    assert model.generate_until([request]) == [REPLY]


def test_a_target_is_scored_as_the_next_reply(model):
    start = [said("user", "hi"), said("assistant", "no"), said("user", "hi")]
    unlearned = [message | {"weight": 0} for message in start]
    whole = [[*unlearned, said("assistant", text)] for text in ("the", "a dog")]
    assert model.score([start, start], ["the", "a dog"]) == pytest.approx(model.score(whole))
