"""Every part of a user's row reaches the model, or the run says so. Scores are transformers'."""

import datetime
import json
import pathlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import meshtrain as mt
from meshtrain.data.text.chat import rendering
from tests.helpers import losses, metrics, write_lines
from tests.pretrained.test_fine_tuning import LM, chat_model, write_rows

TEMPLATE = (
    "{% if tools %}tools: {% for t in tools %}{{ t.function | tojson }}{% endfor %}</s>{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}"
    "{% endif %}<|start|>{{ m.role }}<|header|>"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }})"
    "{% endfor %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|header|>{% endif %}"
)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "ring", "description": "Rings."}}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(name, arguments):
    function = {"name": name, "arguments": arguments}
    return reply(None, tool_calls=[{"type": "function", "function": function}])


SYSTEM, RESULT = {"role": "system", "content": "be kind"}, {"role": "tool", "content": "done"}
RING, OPEN = call("ring", {"times": 2}), call("open", {"gate": "north"})
TOOL_USE = [user("ring"), RING, RESULT, reply("it rang")]
WRONG, RIGHT = [user("two?"), reply("five")], [user("no"), reply("two")]
SHAREGPT = [
    {"from": "human", "value": "ring"},
    {"from": "function_call", "value": json.dumps(RING["tool_calls"][0]["function"])},
    {"from": "observation", "value": "done"},
    {"from": "gpt", "value": "it rang"},
]
# Each row, and what it means: the messages, which of them are learned, and the tools.
ROWS = [
    ({"messages": [user("day?"), reply("yes", reasoning_content="sun")]}, None, [1], None),
    ({"messages": TOOL_USE}, None, [1, 3], None),
    ({"messages": TOOL_USE, "tools": TOOLS}, None, [1, 3], TOOLS),
    ({"messages": TOOL_USE, "tools": json.dumps(TOOLS)}, None, [1, 3], TOOLS),
    ({"messages": TOOL_USE, "tools": [TOOLS[0]["function"]]}, None, [1, 3], TOOLS),
    ({"messages": [user("ring"), call("ring", '{"times":2}')]}, TOOL_USE[:2], [1], None),
    ({"messages": SHAREGPT, "system": "be kind"}, [SYSTEM, *TOOL_USE], [2, 4], None),
    ({"messages": [SYSTEM, *RIGHT], "system": "be kind", "tools": None}, None, [2], None),
    ({"messages": [WRONG[0], reply("five", weight=0), *RIGHT]}, None, [3], None),
    ({"messages": [WRONG[0], reply("five", loss=False), *RIGHT]}, None, [3], None),
]


@torch.no_grad()
def their_score(model, tokenizer, messages, learned, tools=None):
    """The log-probability from each generation prompt through the next `<|eot|>`."""
    ids = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    log_probabilities = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    headers = [i for i, x in enumerate(ids) if x == tokenizer.convert_tokens_to_ids("<|header|>")]
    total = 0.0
    for start in (headers[index] for index in learned):
        end = ids.index(tokenizer.convert_tokens_to_ids("<|eot|>"), start)
        total += sum(log_probabilities[i, ids[i + 1]].item() for i in range(start, end))
    return total


def scores(cli, file, **settings):
    rows = cli(LM, "--mode=score", f"--input_file={file}", PRETRAINED="saved", **settings).rows
    return [row["score"] for row in rows]


def test_tools_calls_weights_and_system_columns_are_scored_as_they_are_meant(cli):
    model, tokenizer = chat_model(TEMPLATE)
    expected = [
        their_score(model, tokenizer, messages or row["messages"], learned, tools)
        for row, messages, learned, tools in ROWS
    ]
    file = write_rows("a.jsonl", [row for row, *_ in ROWS])
    assert scores(cli, file) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_trls_lists_train_only_the_completion_in_any_format(cli, name):
    model, tokenizer = chat_model(TEMPLATE)
    rows = [{"prompt": [*WRONG, user("go")], "completion": [x]} for x in (RING, OPEN)]
    write_rows("a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")  # Each call gets the other's keys.
    cells = [[json.dumps(x).replace('"', '""') for x in row.values()] for row in rows]
    write_lines("a.csv", ["prompt,completion", *(f'"{a}","{b}"' for a, b in cells)])
    expected = [their_score(model, tokenizer, x["prompt"] + x["completion"], [3]) for x in rows]
    assert scores(cli, name) == pytest.approx(expected, rel=1e-5)


def test_a_number_in_a_call_is_written_as_transformers_writes_it(cli):
    model, tokenizer = chat_model(TEMPLATE.replace("arguments | tojson", "arguments.times"))
    row = json.dumps({"messages": [user("ring"), RING]}).replace('"times": 2', '"times": 2.50')
    write_lines("a.jsonl", [row])
    expected = their_score(model, tokenizer, json.loads(row)["messages"], [1])
    assert scores(cli, "a.jsonl") == pytest.approx([expected], rel=1e-5)


def test_what_the_template_leaves_out_is_refused_unless_allowed(cli):
    chat_model(PLAIN.replace("messages", "messages if m.role != 'system'"))
    rows = [[SYSTEM, *RIGHT], [user("ring"), RING, *RIGHT], [user("a"), reply("b", weight=0.5)]]
    file = write_rows("a.jsonl", [{"messages": x} for x in [RIGHT, *rows]])
    inspect = LM, "--mode=inspect_data", "--gin.PRETRAINED=saved"
    for flags in (
        [*inspect, f"--gin.TRAIN_FILE={file}"],
        [*inspect, "--mode=score", f"--input_file={file}"],
    ):
        err = cli(*flags, status=2).err
        assert "3 of 4 rows" in err
        assert "a.jsonl:2, message 1 (system)" in err
        assert "a.jsonl:3, message 2 (assistant)" in err
    allowed = cli(*inspect, TRAIN_FILE=file, ALLOW_DROPPED_PARTS=True)
    assert "1 of 4 rows have a tool call that the chat template leaves out" in allowed.err
    assert "⟦assistant: </s>⟧" not in allowed.out  # An empty reply is not taught in its place.


def test_reasoning_that_is_cut_from_an_earlier_turn_is_counted(cli):
    chat_model(TEMPLATE)
    rows = [{"messages": [user("a"), reply("b", thinking="c"), *more]} for more in ([], RIGHT)]
    err = cli(
        LM, "--mode=inspect_data", PRETRAINED="saved", TRAIN_FILE=write_rows("a.jsonl", rows)
    ).err
    assert "1 of 2 rows have reasoning in an earlier turn" in err


def test_the_work_is_linear_in_the_turns(cli, monkeypatch):
    chat_model(TEMPLATE)
    ask, rendered = rendering._ask_the_sandbox, []

    def counted(seconds, source, date, variables):
        rendered.append(len(json.loads(variables)["messages"]))
        return ask(seconds, source, date, variables)

    monkeypatch.setattr(rendering, "_ask_the_sandbox", counted)
    file = write_rows("a.jsonl", [{"messages": [user("go"), *[RING, RESULT] * 200, *RIGHT * 200]}])
    lengths = {"TASK_FEATURE_LENGTHS": {"targets": 32}}
    cli(LM, "--mode=prepare", "--output_dir=p", PRETRAINED="saved", TRAIN_FILE=file, **lengths)
    assert 800 < sum(rendered) < 5 * 800


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "runs for",
        ),
        ("{{ 9 ** (9 ** 12) }}", "runs for"),
        ("{{ 'a' * 10**10 }}", "bytes of memory"),
        ("{{ 'a' | center(10**8) }}", "bytes of memory"),
        ("{% for %}", "fails on its line 1"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for m in messages %}{{ m.content | length }}{% endfor %}", "cannot be told apart"),
    ],
)
def test_a_template_that_runs_on_or_fails_is_refused(cli, monkeypatch, template, message):
    if message == "runs for":
        monkeypatch.setattr(rendering, "_SECONDS", 0.3)
    chat_model(template)
    file = write_rows("a.jsonl", [{"messages": RIGHT}])
    err = cli(LM, "--mode=score", f"--input_file={file}", PRETRAINED="saved", status=2).err
    assert message in err.partition("a.jsonl:1: the chat template")[2]


def test_a_conversation_whose_reply_is_cut_away_is_left_out_and_never_a_loss_of_zero(cli):
    chat_model(TEMPLATE)
    long, short = {"messages": [user("the cat " * 40), reply("yes")]}, {"messages": RIGHT}
    files = {name: write_rows(f"{name}.jsonl", rows) for name, rows in
             {"long": [long] * 2, "mixed": [long] * 9 + [short]}.items()}  # fmt: skip
    run = {"PRETRAINED": "saved", "TASK_FEATURE_LENGTHS": {"targets": 48}, "BATCH_SIZE": 1}
    run |= {"TRAIN_STEPS": 3, "LOG_PERIOD": 1}
    nothing = "2 of 2 examples"
    assert nothing in cli(LM, status=2, TRAIN_FILE=files["long"], **run).err
    assert (
        nothing in cli(LM, status=2, TRAIN_FILE=files["mixed"], EVAL_FILE=files["long"], **run).err
    )
    assert "9 of 10 examples" in cli(LM, TRAIN_FILE=files["mixed"], **run).err
    assert min(losses("runs/lm")) > 1


@pytest.mark.slow
@pytest.mark.parametrize("end", ["<|eot|>", "<|over|>"], ids=["a token", "several"])
def test_a_tuned_model_stops_and_is_exported_with_the_template_that_it_was_trained_with(cli, end):
    chat_model(template={"default": PLAIN, "rag": "documents"})
    template = pathlib.Path("chat.jinja")
    template.write_text(trained_with := TEMPLATE.replace("<|eot|>", end))
    file = write_rows("a.jsonl", [{"id": 7, "score": 1, "messages": [user("day?"), reply("yes")]}])
    run = {"PRETRAINED": "saved", "TRAIN_FILE": file, "CHAT_TEMPLATE": template, "BATCH_SIZE": 1}
    cli(LM, "--model_dir=run", TRAIN_STEPS=150, LEARNING_RATE=0.03, **run)
    template.write_text("edited for the next experiment")

    predicted = cli(
        "--model_dir=run", "--mode=predict", f"--input_file={file}", MAX_DECODE_LENGTH=40
    )
    assert predicted.rows[0]["prediction"] == "<think></think>yes"
    assert "had not ended" not in predicted.err
    (scored,) = cli("--model_dir=run", "--mode=score", f"--input_file={file}").rows
    assert (scored["id"], scored["input_score"]) == (7, 1)
    other = write_lines("other.jinja", [PLAIN])
    assert (
        "another chat template"
        in cli("--model_dir=run", status=2, TRAIN_STEPS=151, CHAT_TEMPLATE=other).err
    )

    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.chat_template == {"default": trained_with, "rag": "documents"}
    if end == "<|eot|>":
        prompt = tokenizer.apply_chat_template(
            [user("day?")], add_generation_prompt=True, return_tensors="pt"
        )
        ids = transformers.AutoModelForCausalLM.from_pretrained("out").generate(
            **prompt, max_length=99
        )
        assert tokenizer.decode(ids[0]).endswith("<|header|><think></think>yes<|eot|>")


def test_a_conversation_with_tools_takes_the_template_for_tools(cli):
    model, tokenizer = chat_model(template={"default": PLAIN, "tool_use": TEMPLATE})
    (score,) = mt.load("saved").score([{"messages": TOOL_USE, "tools": TOOLS}])
    assert score == pytest.approx(their_score(model, tokenizer, TOOL_USE, [1, 3], TOOLS), rel=1e-5)


@pytest.mark.slow
def test_a_run_that_resumes_on_another_day_has_the_same_ids(cli, monkeypatch):
    chat_model("{{ strftime_now('%d %b %Y') }}" + PLAIN)
    run = {"PRETRAINED": "saved", "TRAIN_FILE": write_rows("a.jsonl", [{"messages": RIGHT}])}
    run |= {"BATCH_SIZE": 1, "LEARNING_RATE": 0, "LOG_PERIOD": 1}
    today = datetime.date.today().strftime("%d %b %Y")
    assert today in cli(LM, "--mode=inspect_data", **run).out
    cli(LM, "--model_dir=run", TRAIN_STEPS=1, **run)

    monkeypatch.setattr("meshtrain.data.identity.today", lambda: datetime.date(2031, 5, 6))
    assert "06 May 2031" in cli(LM, "--mode=inspect_data", **run).out
    cli("--model_dir=run", TRAIN_STEPS=2)
    assert [row["loss"] for row in metrics("run")] == [losses("run")[0]] * 2
