"""Pairs, texts and conversations get the ids that transformers gives them."""

import functools
import json
import pathlib
import tempfile

import numpy as np
import pytest
import transformers
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st

import meshtrain as mt
from meshtrain.data import Classification, Continuation, TextToText
from meshtrain.data.rows.packing import make_rows
from meshtrain.data.text.documents import Pair
from meshtrain.data.text.objectives import framed_text
from meshtrain.data.text.tokenizer_files import JsonTokenizer, load_vocabulary
from meshtrain.data.text.vocabulary import train_sentencepiece
from meshtrain.pretrained.tokenizer_export import tokenizer_files
from tests.data.text import tokenizer_kinds as kinds

PIECES = ["the", " cat", "s", "at", " ", "\n", "\n\n", "Answer:", "yes", "2+2=", "4", " red", "é"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)


@functools.cache
def both(kind):
    """The same tokenizer as ours and as transformers'."""
    with tempfile.TemporaryDirectory() as folder:
        if kind == "sentencepiece":
            ours = train_sentencepiece([*kinds.TEXTS, "é"], 100)
            for name, content in tokenizer_files(ours, "llama").items():
                pathlib.Path(folder, name).write_bytes(content)
            return ours, transformers.AutoTokenizer.from_pretrained(folder)
        is_for_pairs = kind in ("bert", "roberta")
        theirs = kinds.pair_tokenizer(kind) if is_for_pairs else getattr(kinds, kind)()
        theirs.save_pretrained(folder)
        return load_vocabulary(epath.Path(folder)), theirs


@pytest.mark.parametrize("kind", ["byte_level", "llama_2", "sentencepiece"])
@settings(max_examples=60)
@given(inputs=texts, targets=texts)
def test_a_pairs_ids_are_those_of_the_joined_text(kind, inputs, targets):
    ours, theirs = both(kind)
    inputs = f"red {inputs}"  # With no token of its own, the inputs would get a start token.
    (example,) = Continuation().from_pairs([Pair(inputs, targets)], ours)
    joined = theirs(inputs + targets)["input_ids"]
    assert example["inputs"] + example["targets"] == [*joined, theirs.eos_token_id]
    if "é" not in inputs:  # The inputs are as many whole tokens as fit before the targets.
        given_ids = example["inputs"][len(ours.prefix) :]
        assert inputs.startswith(ours.decode(given_ids))
        assert len(ours.decode(given_ids + example["targets"][:1], True)) > len(inputs)


@pytest.mark.parametrize("kind", ["llama_2", "sentencepiece"])
def test_start_and_end_tokens_are_not_doubled(kind):
    ours, _ = both(kind)
    bos, eos = ours.token_ids.bos, ours.token_ids.eos
    pair = Pair("<s>the cat", " sat</s>")
    (example,) = Continuation().from_pairs([pair], ours)
    text = framed_text(ours.encode(["<s>the cat sat</s>"])[0], ours)
    for ids in text, example["inputs"] + example["targets"]:
        assert (ids[0], ids[-1], ids.count(bos), ids.count(eos)) == (bos, eos, 1, 1)
    assert TextToText().from_pairs([pair], ours)[0]["targets"].count(eos) == 1


def test_targets_end_with_the_tokenizers_end_token_and_stop_at_the_configs_too():
    files = both("llama_2")[0].files() | {
        "tokenizer_config.json": json.dumps({"eos_token": "<|eot|>"}).encode(),
        "generation_config.json": json.dumps({"eos_token_id": [2, 5]}).encode(),
    }
    vocabulary = JsonTokenizer(files)
    pairs = [Pair("the", text) for text in (" cat", " cat<|eot|>")]
    first, second = Continuation().from_pairs(pairs, vocabulary)
    assert first == second
    assert (first["targets"][-1], vocabulary.token_ids.stops) == (5, (5, 2))
    exported = json.loads(tokenizer_files(vocabulary, "llama")["generation_config.json"])
    assert exported["eos_token_id"] == [5, 2]


LISTED = {"content": "<call>", "special": False, "normalized": False}


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {"90": LISTED, "91": LISTED | {"content": "go", "lstrip": True}}},
        {"additional_special_tokens": ["<call>"]},
        {"tokenizer_class": "LlamaTokenizer", "legacy": False},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True},
    ],
)
def test_the_tokenizers_config_changes_the_ids_as_in_transformers(tmp_path, config):
    content = json.loads(kinds.llama_2().backend_tokenizer.to_str())
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, spaces]  # As in Llama 2's own file.
    content |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | config
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    samples = ["the<|eot|>cat sat</s> on", " the cat"]
    samples += [] if "legacy" in config else ["the <call> go<call>cat"]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs(samples, add_special_tokens=False)["input_ids"]
    assert load_vocabulary(epath.Path(tmp_path)).encode(samples) == expected
    assert load_vocabulary(epath.Path(tmp_path), is_a_copy=True).encode(samples) != expected


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@settings(max_examples=60)
@given(first=texts, second=texts, length=st.integers(6, 14))
def test_a_classifiers_pair_is_framed_typed_and_cut_as_theirs(kind, first, second, length):
    ours, theirs = both(kind)
    example = Classification([0, 1]).prompt(Pair(first, second_inputs=second), ours)
    features = {"inputs": mt.TokenFeature(mt.Dimension("length", length), has_pairs=True)}
    rows = make_rows([example], features, ours.token_ids)
    options = {"max_length": length, "truncation": True, "padding": "max_length"}
    expected = theirs(first, second, return_token_type_ids=True, **options)
    assert rows["inputs"][0].tolist() == expected["input_ids"]
    if kind == "bert":
        assert rows["inputs_is_second"][0].tolist() == expected["token_type_ids"]


@pytest.mark.parametrize("kind", ["llama_2", "sentencepiece"])
def test_a_prediction_keeps_special_and_unknown_tokens(kind):
    ours, _ = both(kind)
    (ids,) = ours.encode(["the<s> cat✓"])
    prediction = np.array([*ids, ours.token_ids.eos, -1])
    assert TextToText().render("", {}, prediction, ours) == "the<s> cat<unk>"
