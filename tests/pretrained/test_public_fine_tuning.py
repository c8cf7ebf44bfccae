"""Public chat models and classifiers, against transformers."""

import json
import pathlib

import jax
import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import meshtrain as mt
from tests.helpers import write_lines

pytestmark = pytest.mark.pretrained

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "It is Paris."},
    {"role": "user", "content": "And of Italy?"},
    {"role": "assistant", "content": "Rome,\n\nof course."},
]


def test_a_chat_models_ids_loss_and_reply_are_transformers(cli):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    ids = torch.tensor([tokenizer.apply_chat_template(CHAT)["input_ids"]])
    labels = torch.full_like(ids, -100)
    for turn in 1, 3:
        start = tokenizer.apply_chat_template(CHAT[:turn], add_generation_prompt=True)["input_ids"]
        end = len(tokenizer.apply_chat_template(CHAT[: turn + 1])["input_ids"]) - 1  # A line break.
        labels[0, len(start) : end] = ids[0, len(start) : end]
    file = write_lines("a.jsonl", [json.dumps({"messages": CHAT})])
    flags = "--gin_file=configs/lm.gin", f"--gin.PRETRAINED={CHAT_MODEL}"

    shown = cli(*flags, "--mode=inspect_data", TRAIN_FILE=file).out
    assert f"ids: {' '.join(map(str, ids[0].tolist()))}\n" in shown
    (row,) = cli(*flags, "--mode=eval", EVAL_FILE=file).rows
    assert row["loss"] == pytest.approx(theirs(ids, labels=labels).loss.item(), rel=1e-4)
    reply = theirs.generate(torch.tensor([start]), max_new_tokens=12, do_sample=False)
    (row,) = cli(*flags, "--mode=predict", f"--input_file={file}", MAX_DECODE_LENGTH=12).rows
    assert row["prediction"] == tokenizer.decode(reply[0, len(start) :], skip_special_tokens=True)


@torch.no_grad()
def test_a_cross_encoder_scores_pairs_as_in_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Where is Berlin?", "Berlin is in Germany."), ("Where is Berlin?", "Cats purr.")]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        pairs, padding=True, return_tensors="pt"
    )
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(
        **inputs
    ).logits
    np.testing.assert_allclose(mt.load(name).predict(pairs), expected[:, 0], atol=1e-4)


@torch.no_grad()
def test_a_distilbert_with_only_a_list_of_tokens_scores_as_in_transformers():
    name, text = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "A Café so-so film."
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits
    scores = mt.load(name).score([text, text], ["negative", "positive"])
    np.testing.assert_allclose(scores, jax.nn.log_softmax(logits[0].numpy()), atol=1e-4)


def test_a_model_that_is_tuned_on_tool_calls_writes_the_call_and_stops(cli):
    def conversation(request, name, **arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages = [
            {"role": "user", "content": request},
            {"role": "assistant", "tool_calls": [call]},
        ]
        return {"messages": messages, "tools": tools}

    tools = [{"name": "ring"}, {"name": "open"}]
    rows = [conversation(f"Ring {n} times.", "ring", times=n) for n in (2, 3, 4, 5, 6, 8)]
    gates = "north", "east", "west", "red", "old", "main"
    rows += [conversation(f"Open the {gate} gate.", "open", gate=gate) for gate in gates]
    pq.write_table(pa.Table.from_pylist(rows), "train.parquet")
    new = [
        conversation("Ring 7 times.", "ring", times=7),
        conversation("Open the south gate.", "open", gate="south"),
    ]
    pq.write_table(pa.Table.from_pylist(new), "new.parquet")
    pathlib.Path("tools.jinja").write_text(
        "<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
        "<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    settings = {"PRETRAINED": CHAT_MODEL, "TRAIN_FILE": "train.parquet", "LORA_RANK": 8}
    settings |= {"CHAT_TEMPLATE": "tools.jinja", "BATCH_SIZE": 2, "TRAIN_STEPS": 30}
    cli(
        "--gin_file=configs/lm.gin",
        "--model_dir=run",
        LEARNING_RATE=2e-3,
        WARMUP_STEPS=5,
        **settings,
    )

    calls = [row["messages"][1]["tool_calls"][0]["function"] for row in new]
    expected = [f"<call>{json.dumps(call)}</call>" for call in calls]
    flags = "--model_dir=run", "--mode=predict", "--input_file=new.parquet"
    assert [row["prediction"] for row in cli(*flags, MAX_DECODE_LENGTH=48).rows] == expected

    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    loaders = {
        "out": transformers.AutoModelForCausalLM,
        "out/adapter": peft.AutoPeftModelForCausalLM,
    }
    for folder, loader in loaders.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = loader.from_pretrained(folder, dtype=torch.float32)
        for row, call in zip(new, expected, strict=True):
            prompt = tokenizer.apply_chat_template(
                row["messages"][:1], tools=tools, add_generation_prompt=True, return_tensors="pt"
            )
            ids = model.generate(**prompt, max_new_tokens=48, do_sample=False)
            assert tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]) == f"{call}<|im_end|>"
