"""A user's language model is served by what it can do, and not by its class."""

import math

import gin
import numpy as np
import pytest

import meshtrain as mt
from meshtrain.models import LanguageModel
from tests.helpers import metrics, saved_arrays, sentences, write_lines
from tests.pretrained.comparison import load, relative_error, their_logits
from tests.pretrained.random_models import save_model, save_tokenizer

IDS = [3, 9, 4, 11, 5]


@gin.register
class EmptySubclass(LanguageModel):
    pass


@gin.register
class Bigrams(mt.Model):
    def features(self):
        return {"targets": mt.TokenFeature(mt.Dimension("length", 16))}

    def logits(self, batch):
        previous, vocab = (mt.Dimension(x, batch.vocabulary.size) for x in ("previous", "vocab"))
        return mt.layers.embedding(batch["targets"], previous, vocab, name="table")

    def loss(self, batch):
        tokens = batch.tokens("targets")
        labels, counts = (mt.shift(x, -1, "length", False) for x in (tokens.ids, tokens.positions))
        values = mt.layers.softmax_cross_entropy_with_logits(self.logits(batch), labels, "vocab")
        mt.add_loss("cross_entropy", values, counts > 0)


def test_an_empty_subclass_starts_from_a_public_checkpoint_and_exports(cli):
    _, theirs, _ = save_model("saved", "llama")
    settings = {"PRETRAINED": "saved", "MODEL": "@EmptySubclass()", "LEARNING_RATE": 1e-9}
    settings |= {"TRAIN_FILE": write_lines("a.txt", sentences(9)), "BATCH_SIZE": 2}
    cli("--gin_file=configs/lm.gin", "--model_dir=run", **settings, TRAIN_STEPS=1)
    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    assert relative_error(their_logits(load("lm", "out"), IDS), their_logits(theirs, IDS)) < 1e-4


def test_a_model_of_its_own_gets_logits_and_bits_per_byte(cli):
    tokenizer, text = save_tokenizer("words"), "the cat sat on the mat"
    lines = ["include 'base.gin'", "include 'tasks/pairs.gin'", "MODEL = @Bigrams()"]
    lines += ["include 'optimizers/sgd.gin'", "Data.objective = @Continuation()"]
    file = write_lines("a.txt", [text])
    settings = {"TRAIN_FILE": file, "EVAL_FILE": file, "VOCABULARY": "words", "BATCH_SIZE": 1}
    config = write_lines("mine.gin", lines)
    cli(f"--gin_file={config}", "--model_dir=run", **settings, LEARNING_RATE=0.1, TRAIN_STEPS=2)

    table, ids = saved_arrays("run", 2)["table"], [*tokenizer(text)["input_ids"], 1]
    np.testing.assert_allclose(mt.load("run").logits([IDS])[0], table[IDS])
    nats = (np.logaddexp.reduce(table[ids[:-1]], axis=1) - table[ids[:-1], ids[1:]]).sum()
    expected = nats / math.log(2) / len(text.removeprefix("the"))
    assert metrics("run", "eval")[-1]["bits_per_byte"] == pytest.approx(expected, rel=1e-5)
