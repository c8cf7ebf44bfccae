"""Conversations, pairs and long examples, from a user's file to the loss, against transformers."""

import json
import pathlib

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from meshtrain.data import metrics as shipped_metrics
from tests.data.text import tokenizer_kinds
from tests.helpers import metrics, sentences, write_lines
from tests.pretrained.random_models import SIZES, save_model

LM, CLASSIFIER = "--gin_file=configs/lm.gin", "--gin_file=configs/bert_classifier.gin"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CHAT = [
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "sat on the mat"},
    {"role": "user", "content": "the dog"},
    {"role": "assistant", "content": "ran"},
]


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def chat_model(template=TEMPLATE):
    _, model, _ = save_model("saved", "llama", {"vocab_size": 330, "eos_token_id": 2})
    tokenizer = tokenizer_kinds.byte_level()
    tokenizer.chat_template = template
    tokenizer.save_pretrained("saved")
    return model, tokenizer


def classifier(family="bert", **changes):
    sizes = SIZES | {"vocab_size": 330, "intermediate_size": 24, "hidden_dim": 24} | changes
    del sizes["intermediate_size" if family == "distilbert" else "hidden_dim"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained("saved")
    tokenizer = tokenizer_kinds.pair_tokenizer("roberta" if family == "roberta" else "bert")
    tokenizer.save_pretrained("saved")

    @torch.no_grad()
    def logits(*texts, model=model):
        inputs = tokenizer(*texts, return_tensors="pt", return_token_type_ids=family == "bert")
        return model(**inputs).logits[0].numpy()

    return logits


def test_the_loss_and_the_reply_of_a_conversation_are_transformers(cli):
    model, tokenizer = chat_model()
    ids = torch.tensor([tokenizer.apply_chat_template(CHAT, return_dict=False)])
    labels = torch.full_like(ids, -100)
    for turn in 1, 3:
        start = tokenizer.apply_chat_template(CHAT[:turn], add_generation_prompt=True)["input_ids"]
        end = tokenizer.apply_chat_template(CHAT[: turn + 1])["input_ids"]
        labels[0, len(start) : len(end)] = ids[0, len(start) : len(end)]
    expected = model(ids, labels=labels).loss.item()

    speakers = {"user": "human", "assistant": "gpt"}
    sharegpt = [{"from": speakers[m["role"]], "value": m["content"]} for m in CHAT]
    files = {
        "TRAIN_FILE": write_rows("train.jsonl", [{"conversations": sharegpt}] * 9),
        "EVAL_FILE": write_rows("dev.jsonl", [{"messages": CHAT}]),
    }
    cli(LM, "--model_dir=run", PRETRAINED="saved", TRAIN_STEPS=1, LEARNING_RATE=0, **files)
    (trained,), (evaluated,) = metrics("run"), metrics("run", "eval")
    assert [trained["loss"], evaluated["loss"]] == pytest.approx([expected] * 2, rel=1e-5)
    assert trained["tokens"] > 2 * 16 * ids.shape[1]  # They pack.

    file = write_rows("ask.jsonl", [{"messages": CHAT[:3]}])
    (row,) = cli(
        "--model_dir=run", "--mode=predict", f"--input_file={file}", MAX_DECODE_LENGTH=6
    ).rows
    reply = model.generate(torch.tensor([start]), max_new_tokens=6, do_sample=False)[
        0, len(start) :
    ]
    assert row == {"messages": CHAT[:3], "prediction": tokenizer.decode(reply)}

    pathlib.Path("ask.txt").write_text("the cat")
    asked = cli("--model_dir=run", "--mode=predict", "--input_file=ask.txt", MAX_DECODE_LENGTH=1)
    assert "plain text, and are continued as they are" in asked.err


def test_inspect_data_marks_what_is_trained_under_the_users_template(cli):
    chat_model(template=None)
    pathlib.Path("chat.jinja").write_text(TEMPLATE.replace("<|start|>", "#"))
    rows = [{"messages": CHAT[:2]}, {"messages": CHAT[:1]}]
    settings = {"PRETRAINED": "saved", "TRAIN_FILE": write_rows("a.jsonl", rows)}
    assert "a.jsonl:1: this is a conversation" in cli(LM, status=2, **settings).err
    result = cli(LM, "--mode=inspect_data", CHAT_TEMPLATE="chat.jinja", **settings)
    assert r"trained: '#user\nthe cat</s>#assistant\n⟦sat on the mat</s>⟧'" in result.out
    assert "1 of 2 rows have empty replies" in result.err


def test_a_template_makes_a_prompt_of_several_columns(cli):
    chat_model()
    rows = [{"instruction": "{{ say }}", "input": None, "output": " cat"}]
    out = cli(
        LM,
        "--mode=inspect_data",
        PRETRAINED="saved",
        TRAIN_FILE=write_rows("a.jsonl", rows),
        TARGETS_COLUMN="output",
        INPUTS_TEMPLATE="Do {{ instruction }}{% if input %} to {{ input }}{% endif %}:",
    ).out
    assert "trained: 'Do {{ say }}:⟦ cat</s>⟧'" in out


def test_rows_fit_the_data_and_a_cut_target_does_not_end(cli):
    chat_model()
    rows = [{"inputs": "the", "targets": " cat" * count} for count in (3, 3, 3, 300)]
    settings = {"PRETRAINED": "saved", "TRAIN_FILE": write_rows("a.jsonl", rows)}
    cli(LM, "--model_dir=fitted", **settings, TRAIN_STEPS=1, BATCH_SIZE=1)
    assert "{'targets': 512}" in pathlib.Path("fitted/config.gin").read_text()
    result = cli(LM, "--mode=inspect_data", TASK_FEATURE_LENGTHS={"targets": 8}, **settings)
    assert "1 of 4 examples (25.0%) of" in result.err
    assert "Targets and conversations lose their end" in result.err
    assert f"'the⟦{' cat' * 7}⟧'" in result.out


def test_a_token_that_joins_inputs_to_targets_is_warned_of(cli):
    chat_model()
    rows = [{"inputs": "the ", "targets": "cat"}, {"inputs": "the", "targets": " cat"}]
    err = cli(
        LM, "--mode=inspect_data", PRETRAINED="saved", TRAIN_FILE=write_rows("a.jsonl", rows)
    ).err
    assert "In 1 of the first 2 pairs, one token has the end of the inputs" in err


def test_training_tells_of_unknown_tokens_and_evaluation_of_outputs_that_never_end(cli):
    save_model("saved", "llama", {"vocab_size": 90})
    tokenizer_kinds.llama_2().save_pretrained("saved")
    file = write_rows("a.jsonl", [{"inputs": "the", "targets": x} for x in (" cat" * 30, " {cat}")])
    files = {"TRAIN_FILE": file, "EVAL_FILE": file}
    err = cli(LM, "--model_dir=run", PRETRAINED="saved", TRAIN_STEPS=1, **files).err
    assert "1 of 2 examples (50.0%)" in err.partition("hold unknown tokens")[0]
    assert f"{metrics('run', 'eval')[0]['unfinished']} of 2 outputs had not ended after 62" in err


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_pair_is_scored_as_in_transformers_with_no_training_data(cli, family):
    their_logits = classifier(family, id2label={0: "NO", 1: "MAYBE", 2: "YES"})
    pairs = list(zip(sentences(4), sentences(4, seed=1), strict=True))
    file = write_rows("a.jsonl", [{"a": a, "b": b, "targets": "yes"} for a, b in pairs])
    settings = {"PRETRAINED": "saved", "INPUTS_COLUMN": "a,b", "LABELS": "yes,no,maybe"}
    rows = cli(CLASSIFIER, "--mode=score", f"--input_file={file}", **settings).rows
    expected = [torch.tensor(their_logits(*pair)).log_softmax(0)[2].item() for pair in pairs]
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_regression_on_stsb_as_glue_publishes_it(cli):
    their_logits = classifier(num_labels=1)
    pairs, scores = list(zip(sentences(5), sentences(5, 1), strict=True)), [0, 3.8, 5, -1.25, 2.5]
    lines = [f"{i}\t{a}\t{b}\t{scores[i]:.3f}" for i, (a, b) in enumerate(pairs)]
    file = write_lines("a.tsv", ["index\tsentence1\tsentence2\tscore", *lines])
    flags = CLASSIFIER, "--gin_file=tasks/glue/stsb.gin", "--model_dir=run"
    still = {"LEARNING_RATE": 0, "DROPOUT_RATE": 0, "TRAIN_EPOCHS": 1, "Data.pack": False}
    cli(*flags, PRETRAINED="saved", TRAIN_FILE=file, EVAL_FILE=file, BATCH_SIZE=5, **still)

    guesses = np.ravel([their_logits(*pair) for pair in pairs])
    (trained,), (evaluated,) = metrics("run"), metrics("run", "eval")
    squared_error = np.square(guesses - scores).mean()
    assert [trained["loss"], evaluated["loss"]] == pytest.approx([squared_error] * 2, rel=1e-4)
    assert evaluated["pearson"] == pytest.approx(stats.pearsonr(guesses, scores)[0], abs=1e-4)
    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert their_logits(*pairs[0], model=exported) == pytest.approx(guesses[0], abs=1e-6)


@pytest.mark.parametrize(
    ("task", "lines", "inputs"),
    [
        ("cola", ["gj04\t1\t\tthe cat"], "<s>the cat</s>"),
        (
            "mrpc",
            ["\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", '1\t7\t8\t"the\tcat'],
            '<s>"the</s>cat</s>',
        ),
        (
            "qnli",
            ["index\tquestion\tsentence\tlabel", "0\tthe\tcat\tnot_entailment"],
            "<s>the</s>cat</s>",
        ),
    ],
)
def test_glues_files_are_read_as_published(cli, task, lines, inputs):
    classifier()
    flags = CLASSIFIER, f"--gin_file=tasks/glue/{task}.gin", "--mode=inspect_data"
    out = cli(*flags, PRETRAINED="saved", TRAIN_FILE=write_lines("train.tsv", lines)).out
    assert f"inputs: {inputs!r}" in out
    assert "label: [1]" in out


def test_metrics_by_hand():
    targets, predictions = ["1", "1", "1", "0", "0"], ["1", "1", "0", "1", "0"]
    assert shipped_metrics.f1(targets, predictions) == {"f1": pytest.approx(2 / 3)}
    assert shipped_metrics.matthews(targets, predictions) == {"matthews": pytest.approx(1 / 6)}
    for text in "今天天气很好", "きょうはいいてんき", "the cat sat on it":
        assert shipped_metrics.bleu([text], [text]) == {"bleu": pytest.approx(100)}
