"""The real chat templates that TRL ships, on random conversations, against transformers."""

import collections
import importlib.util
import itertools
import json
import pathlib
import random
import re

import jinja2
import pytest
import tokenizers
import transformers

from meshtrain import UserError
from meshtrain.data.files import conversations
from meshtrain.data.findings import collecting
from meshtrain.data.text import chat
from meshtrain.data.text.tokenizer_files import JsonTokenizer
from tests.data.text.tokenizer_kinds import byte_level
from tests.helpers import slow_except

FOLDER = pathlib.Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# These are for models of images, and want each content as a list of parts.
NAMES = [x.stem for x in sorted(FOLDER.glob("*.jinja")) if not re.match("idef|llava|smolv", x.stem)]
WITH_TOOLS = ["qwen3", "qwen3_5_think", "llama3_1", "mistral_7b_v0_3", "gptoss", "glm4moe"]
# A real tokenizer's end token, where that is not the first tag after a reply.
END_TOKENS = {"inkling": "<|content_model_end_sampling|>"}
SCHEMA = {"type": "object", "properties": {"times": {"type": "integer", "description": "Count."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": SCHEMA},
    }
    for name in ("ring", "knock")
]


def tokenizers_for(name):
    """Ours and transformers', in which each tag of the template is one token."""
    template = (FOLDER / f"{name}.jinja").read_text()
    backend = tokenizers.Tokenizer.from_str(byte_level().backend_tokenizer.to_str())
    backend.add_special_tokens(re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]", template))
    config = {"bos_token": "<s>", "eos_token": END_TOKENS.get(name.partition("_")[0], "</s>")}
    config["chat_template"] = template
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    ours = JsonTokenizer({file: text.encode() for file, text in files.items()})
    return ours, transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **config)


def random_conversation(rng, has_tools):
    """Each text has a word of its own, which starts with `Q` unless the assistant says it."""
    numbers = itertools.count(100)

    def text(letter):
        pieces = ["the cat", "user", "assistant", "é ✓", "a\n\nb", "<b>", '"yes"', "2 < 3", "{}"]
        words = [*rng.sample(pieces, rng.randrange(3)), f"{letter}{next(numbers)}"]
        return " ".join(rng.sample(words, len(words)))

    def reply(**fields):
        reasoning = {"reasoning_content": text("R")} if rng.random() < 0.5 else {}
        return {"role": "assistant", **reasoning, **fields, "weight": int(rng.random() < 0.8)}

    messages = [{"role": "system", "content": text("Q")}] if rng.random() < 0.3 else []
    question = text("Q")
    for _ in range(rng.randint(1, 4)):
        question = question if rng.random() < 0.2 else text("Q")
        messages.append({"role": "user", "content": question})
        for _ in range(rng.randrange(3) * has_tools):
            name, call_id = rng.choice(["ring", "knock"]), f"call{next(numbers):05}"
            function = {"name": name, "arguments": {"times": rng.randrange(9), "at": text("A")}}
            call = {"id": call_id, "type": "function", "function": function}
            messages.append(reply(content="", tool_calls=[call]))
            messages.append(
                {"role": "tool", "name": name, "tool_call_id": call_id, "content": text("Q")}
            )
        messages.append(reply(content=text("A")))
    return messages, TOOLS if has_tools else None


def encoded(messages, tools, vocabulary):
    """The example, and whether anything was found that a run would refuse."""
    read = conversations.as_messages(json.dumps(messages))
    conversation = conversations.conversation_of(read, {"tools": tools}, "row 1")
    with collecting() as findings:
        (example,) = chat.encode_conversations([conversation], vocabulary)
    return example, bool(findings.faulty_rows)


def trained_runs(is_trained, offsets):
    """The characters of each run of trained tokens, and where its first token ends."""
    runs = itertools.groupby(zip(is_trained, offsets, strict=True), lambda pair: pair[0])
    spans = ([span for _, span in run] for flag, run in runs if flag)
    return [(run[0][0], run[0][1], run[-1][1]) for run in spans]


def check_conversation(messages, tools, ours, theirs, seen):
    def written(messages, **options):
        return theirs.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    try:
        text = written(messages)
    except (jinja2.TemplateError, TypeError):
        return
    words = re.findall(r"[QA]\d{3}", json.dumps(messages))
    example, has_a_fault = encoded(messages, tools, ours)
    if not all(word in text for word in words) or (tools and "Does it." not in text):
        # Only another form of the calls, which transformers does not try, can be whole.
        assert has_a_fault or all(word in ours.decode(example["targets"]) for word in words)
        seen["dropped"] += 1
        return
    assert not has_a_fault
    assert example["targets"] == theirs.apply_chat_template(messages, tools=tools)["input_ids"]

    offsets = ours.locate([text])[0].spans
    runs = trained_runs([not given for given in example["is_given"]], offsets)
    turns = [i for i, x in enumerate(messages) if x["role"] == "assistant" and x["weight"]]
    assert len(runs) == len(turns)
    for index, (start, end_of_first_token, end) in zip(turns, runs, strict=True):
        own = set(re.findall(r"[RA]\d{3}", json.dumps(messages[index])))
        assert set(re.findall(r"[QRA]\d{3}", text[start:end])) == {x for x in own if x in text}
        prompt = written(messages[:index], add_generation_prompt=True)
        if text.startswith(prompt):
            assert start <= len(prompt) < end_of_first_token
            seen["starts"] += 1
        if end < len(text):  # GLM has no token after its last turn.
            assert any(text[:end].endswith(token) for token in theirs.added_tokens_encoder)
    seen["with tools" if tools else "plain"] += 1


@pytest.mark.parametrize("name", slow_except(NAMES, *WITH_TOOLS, "deepseekv3", "phi3", "gemma4"))
def test_the_ids_are_transformers_and_each_turn_is_trained_from_its_prompt_on(name):
    ours, theirs = tokenizers_for(name)
    rng, seen = random.Random(name), collections.Counter()
    for number in range(16):
        check_conversation(*random_conversation(rng, number % 2), ours, theirs, seen)
    assert seen["plain"]
    assert seen["with tools"] or name not in WITH_TOOLS


@pytest.mark.parametrize(
    "name", slow_except([x for x in NAMES if x.endswith("_training")], "qwen3_training")
)
def test_a_turn_ends_where_trls_own_marks_end(name):
    ours, theirs = tokenizers_for(name)
    messages = [{"role": role, "content": "the cat"} for role in ["user", "assistant"] * 2]
    marked = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True)
    text = theirs.apply_chat_template(messages, tokenize=False)
    offsets = ours.locate([text])[0].spans
    example, _ = encoded(messages, None, ours)
    found = trained_runs([not given for given in example["is_given"]], offsets)
    expected = [text[:end].rstrip() for *_, end in trained_runs(marked["assistant_masks"], offsets)]
    if name.startswith("phi"):  # TRL also marks the end token that follows the last `<|end|>`.
        expected[-1] = expected[-1].removesuffix("</s>").rstrip()
    assert [text[:end] for *_, end in found] == expected


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("phi3", ["<|end|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),  # `<|end|>` also ends its reasoning.
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
    ],
)
def test_the_tokens_that_end_a_turn_are_stops(name, ends):
    ours, theirs = tokenizers_for(name)
    assert theirs.convert_ids_to_tokens(list(chat.stop_ids(ours))) == ["</s>", *ends]


@pytest.mark.parametrize("arguments", [{"times": 2}, '{"times": 2}'])
def test_deepseek_gets_arguments_as_text(arguments):
    ours, _ = tokenizers_for("deepseekv3")
    call = {"type": "function", "function": {"name": "ring", "arguments": arguments}}
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [call]}]
    example, has_a_fault = encoded(messages, None, ours)
    assert not has_a_fault
    assert '```json\n{"times": 2}\n```' in ours.decode(example["targets"])


def test_a_conversation_that_the_template_refuses_is_refused_in_its_words():
    ours, _ = tokenizers_for("mistral_7b_v0_3")
    messages = [{"role": role, "content": "a"} for role in ("user", "user", "assistant")]
    with pytest.raises(UserError, match="roles must alternate"):
        encoded(messages, None, ours)


def trained_texts(name, messages):
    ours, _ = tokenizers_for(name)
    example, has_a_fault = encoded(messages, None, ours)
    assert not has_a_fault
    runs = itertools.groupby(
        zip(example["targets"], example["is_given"], strict=True), lambda x: x[1]
    )
    return [ours.decode([x for x, _ in run], True) for is_given, run in runs if not is_given]


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


@pytest.mark.parametrize("name", ["gptoss", "olmo3_think", "qwen2_5"])
def test_a_message_with_no_word_is_still_a_turn(name):
    first, second, third = trained_texts(name, turns("q", "", "", "<ok/>", "[NEXT]", "end"))
    assert "<ok/>" in second
    assert not re.search("user|NEXT", first + second + third)


def test_an_end_token_that_a_reply_quotes_does_not_end_it():
    call = {"name": "say", "arguments": {"text": "<|im_end|>", "times": 2}}
    messages = turns("q", "it is <|im_end|>", "q") + [{"role": "assistant", "tool_calls": [call]}]
    first, second = trained_texts("qwen2_5", messages)
    assert first == "it is <|im_end|><|im_end|>"
    assert second.endswith('"times": 2}}\n</tool_call><|im_end|>')


def test_a_tools_result_may_come_as_a_users_message():
    messages = turns("q", "first", "<tool_response>done</tool_response>", "second")
    assert trained_texts("qwen3_5_think", messages)[1].endswith("second<|im_end|>")


@pytest.mark.parametrize("key", ["arguments", "parameters", "args"])
def test_a_calls_arguments_go_by_any_usual_name(key):
    message = {"role": "assistant", "tool_calls": [{"name": "ring", key: {"times": 2}}]}
    assert '{"times": 2}' in trained_texts("qwen2_5", [*turns("q"), message])[0]
    message["tool_calls"][0][key] = '{"times": '
    with pytest.raises(UserError, match="not valid JSON"):
        trained_texts("qwen2_5", [*turns("q"), message])
