"""Evaluation's `tokens`, `bits_per_byte` and sliding windows, against transformers and NumPy."""

import json
import math
import pydoc_data.topics

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from meshtrain.data.text.sliding_windows import sliding_windows
from meshtrain.data.text.vocabulary import train_sentencepiece
from meshtrain.language import UserError
from meshtrain.training.inference.bits_per_byte import BitsPerByte
from meshtrain.training.step.terms import Ratio, Terms
from tests.helpers import TINY, make_run, sentences, write_lines
from tests.pretrained.comparison import load, their_logits

LM = "--gin_file=configs/lm.gin"


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def log_probabilities(model, ids):
    """Of each token but the first, given those before it."""
    logits = their_logits(model, ids).astype(np.float64)[:-1]
    return logits[np.arange(len(logits)), ids[1:]] - np.logaddexp.reduce(logits, axis=1)


def expected_row(model, tokenizer, texts, length, stride, windows=None):
    """Scores each token in the first window that holds it. A piece has a letter for each byte."""
    nats, pieces = 0.0, []
    for text in texts:
        ids, seen = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id], set()
        for start in range(0, len(ids), stride)[:windows]:
            window = ids[start : start + length]
            new = [place for place in range(1, len(window)) if start + place not in seen]
            seen |= set(range(start, start + length))
            if new:
                nats -= log_probabilities(model, window)[np.array(new) - 1].sum()
                pieces += tokenizer.convert_ids_to_tokens([window[place] for place in new])
    size = sum(len(piece) for piece in pieces if piece != tokenizer.eos_token)
    return {
        "tokens": len(pieces),
        "perplexity": math.exp(nats / len(pieces)),
        "bits_per_byte": nats / math.log(2) / size,
    }


@pytest.fixture(scope="module")
def small_gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(sentences(50), 280, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    transformers.set_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 280}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.mark.parametrize(
    ("stride", "limit", "texts"),
    [
        (None, None, sentences(3) + [". ".join(sentences(6))]),
        # Each of these characters is several tokens, so windows end within them.
        (5, None, ["the 猫が木の下に座った, café 🐈 on the mat", "a dog"]),
        (3, 4, [". ".join(sentences(6))]),
    ],
)
def test_a_row_agrees_with_transformers(cli, small_gpt2, stride, limit, texts):
    folder, model, tokenizer = small_gpt2
    (row,) = cli(
        LM,
        "--mode=eval",
        devices=2,
        PRETRAINED=folder,
        EVAL_FILE=write_rows("test.jsonl", [{"text": text} for text in texts]),
        TASK_FEATURE_LENGTHS={"targets": 16},
        EVAL_STRIDE=stride,
        MAX_EVAL_EXAMPLES=limit,
    ).rows
    expected = expected_row(model, tokenizer, texts, 16, stride or 16, limit)
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.pretrained
def test_distilgpt2_has_the_sliding_window_perplexity_of_transformers(cli):
    name = "distilbert/distilgpt2"
    text = pydoc_data.topics.topics["specialnames"][:6000]
    (row,) = cli(
        LM,
        "--mode=eval",
        PRETRAINED=name,
        EVAL_FILE=write_lines("test.txt", [text]),
        TEXT_UNIT="file",
        TASK_FEATURE_LENGTHS={"targets": 512},
        EVAL_STRIDE=256,
        EVAL_BATCH_SIZE=1,
    ).rows
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = expected_row(load("lm", name), tokenizer, [text], 512, 256)
    print(row, expected)
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@given(count=st.integers(0, 40), length=st.integers(2, 12), data=st.data())
def test_overlapping_windows_predict_each_token_once_from_a_long_context(count, length, data):
    stride = data.draw(st.integers(1, length - 1))
    windows = list(sliding_windows(list(range(count)), length, stride))
    assert [token for window in windows for token in window["targets"]] == list(range(1, count))
    for window in windows:
        ids = window["inputs"] + window["targets"]
        assert ids == list(range(ids[0], min(ids[0] + length, count)))
        assert ids[0] == 0 or len(window["inputs"]) == length - stride


@pytest.fixture(scope="module")
def sentencepiece_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "sentencepiece.model"
    path.write_bytes(train_sentencepiece(sentences(200), 64).model)
    return path


def counted_bytes(tmp_path, rows, **settings):
    """What the evaluation of these rows divides its bits by."""
    run = make_run(
        "configs/lm.gin", EVAL_FILE=write_rows(tmp_path / "test.jsonl", rows), **TINY, **settings
    )
    bits_per_byte = BitsPerByte(run.loaded, run.corpus.eval_sets()[0])
    one_bit = Terms({"cross_entropy": [Ratio(np.log(2), np.float64(bits_per_byte.tokens))]}, {})
    return 1 / bits_per_byte({}, one_bit)["bits_per_byte"]


@pytest.mark.parametrize("stride", [1, 7])
@pytest.mark.parametrize("text", [" ".join(sentences(9)), "the 猫 sat, 1234 € on the mat"])
def test_a_text_that_is_all_predicted_counts_its_own_bytes(
    tmp_path, sentencepiece_file, text, stride
):
    """SentencePiece adds a first space, and here has unknown tokens. Neither changes the count."""
    settings = {"EVAL_STRIDE": stride, "TASK_FEATURE_LENGTHS": {"targets": 8}}
    found = counted_bytes(tmp_path, [{"text": text}], VOCABULARY=sentencepiece_file, **settings)
    assert found == pytest.approx(len(text.encode()))


def test_a_pair_counts_the_targets_that_fit_in_the_row(tmp_path, sentencepiece_file):
    def count(targets):
        rows = [{"inputs": "the old dog ran", "targets": targets}]
        lengths = {"targets": 32}
        return counted_bytes(
            tmp_path, rows, VOCABULARY=sentencepiece_file, TASK_FEATURE_LENGTHS=lengths
        )

    assert count("under the tree") == pytest.approx(len("under the tree"))
    assert count("cat " * 50) == pytest.approx(count("cat " * 90))


def test_bare_ids_have_tokens_and_no_bytes():
    run = make_run("configs/lm.gin", **TINY, TASK_FEATURE_LENGTHS={"targets": 8})
    (row,) = run.evaluators()[0](run.lowering.initialize(), 0)
    assert row["tokens"] == row["examples"] * 7
    assert "bits_per_byte" not in row


@pytest.mark.parametrize(
    ("config", "row", "stride", "message"),
    [
        ("lm", {"text": "a cat"}, 129, "would skip tokens, since a row holds 128"),
        ("lm", {"inputs": "a", "targets": "cat"}, 4, r"has the fields \['inputs', 'targets'\]"),
        ("lm", None, 4, "give EVAL_FILE"),
        ("t5", {"text": "a cat"}, 4, "for a decoder-only language model"),
    ],
)
def test_a_stride_that_cannot_take_effect_is_refused(
    tmp_path, sentencepiece_file, config, row, stride, message
):
    file = row and write_rows(tmp_path / "test.jsonl", [row])
    settings = {"EVAL_FILE": file, "EVAL_STRIDE": stride, "VOCABULARY": sentencepiece_file}
    with pytest.raises(UserError, match=message):
        make_run(f"configs/{config}.gin", **TINY, **settings).corpus.eval_sets()
