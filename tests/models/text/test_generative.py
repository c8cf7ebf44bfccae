import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp

import meshtrain as mt
from meshtrain.data.rows.packing import make_rows
from meshtrain.training.step.terms import scalars, terms_of
from tests.helpers import TINY, make_run, slow, teacher_forced

PAIRS = [
    {"inputs": [5, 6, 7], "targets": [8, 1]},
    {"inputs": [9], "targets": [10, 11, 12, 1]},
    {"inputs": [13, 14], "targets": [1]},
]
SMALL = TINY | {
    "NUM_LAYERS": 1,
    "VOCAB_SIZE": 20,
    "TASK_FEATURE_LENGTHS": {"inputs": 8, "targets": 8},
}


def loss_and_logits(run, pack, training):
    def method(batch):
        run.model.loss(batch)
        return terms_of(batch["targets"].graph), teacher_forced(run.model, batch)

    rows = make_rows(PAIRS, run.model.features(), run.corpus.encoder.token_ids, pack)
    _, outputs = run.definition.build(method, run.model.features(), len(rows["targets"]), training)
    terms, forced = mt.evaluate(outputs, rows)
    return scalars(terms)["loss"], *forced


@pytest.mark.parametrize("config", ["lm", "t5", slow("moe")])
def test_the_loss_is_over_the_targets_and_packing_does_not_change_it(config):
    run = make_run(f"configs/{config}.gin", **SMALL)
    loss, logits, labels, counts = loss_and_logits(run, pack=False, training=False)
    assert labels[counts].tolist() == [8, 1, 10, 11, 12, 1, 1]
    assert_allclose(
        loss, -log_softmax(logits[counts], -1)[range(7), labels[counts]].mean(), rtol=1e-5
    )
    assert_allclose(loss_and_logits(run, pack=True, training=False)[0], loss, rtol=1e-5)


def test_label_smoothing_and_z_loss_leave_out_the_vocabularys_padding():
    run = make_run("configs/lm.gin", **SMALL, LABEL_SMOOTHING=0.2, Z_LOSS=0.1)
    loss, logits, labels, counts = loss_and_logits(run, pack=True, training=True)
    logits, soft = logits[counts][:, :20], 0.8 * np.eye(20)[labels[counts]] + 0.2 / 20
    each = -(soft * log_softmax(logits, -1)).sum(-1) + 0.1 * logsumexp(logits, -1) ** 2
    assert_allclose(loss, each.mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("t5/small", 76_961_152),
        ("t5/base", 247_577_856),
        ("t5/large", 783_150_080),
        ("t5/xl", 2_849_757_184),
        ("t5/xxl", 11_135_332_352),
        ("t5/original_small", 60_506_624),
        ("t5/original_base", 222_903_552),
        ("t5/original_large", 737_668_096),
        ("lm/gpt2", 124_439_808),
        ("lm/gpt2_medium", 354_823_168),
        ("lm/gpt2_large", 774_030_080),
        ("lm/gpt2_xl", 1_557_611_200),
        ("lm/gpt_neo_125m", 125_198_592),
        ("lm/gpt_neo_1_3b", 1_315_575_808),
        ("lm/gpt_neo_2_7b", 2_651_307_520),
        ("lm/llama2_7b", 6_738_415_616),
        ("lm/llama2_13b", 13_015_864_320),
        ("lm/llama2_70b", 68_976_648_192),
    ],
)
def test_the_published_sizes(name, published):
    run = make_run(f"configs/{name.split('/')[0]}.gin", f"models/{name}.gin")
    shapes = [variable.shape for variable in run.lowering.graph.all_variables]
    size = run.corpus.encoder.token_ids.size
    assert sum((s.resize("vocab", size) if "vocab" in s else s).size for s in shapes) == published
