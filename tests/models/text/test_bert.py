import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.data.rows.packing import make_rows
from meshtrain.models.text.bert import pooled_output
from tests.helpers import TINY, make_run


def logits_and_pooled(run, size):
    def method(batch):
        tokens = batch.tokens("targets")
        hidden = run.model.encode(tokens, batch)
        segments = mt.constant([1, 2], "examples:2")
        return run.model.head(hidden, batch), pooled_output(
            run.model.transformer, hidden, tokens, segments
        )

    return run.definition.build(method, run.model.features(), size, training=False)[1]


@pytest.mark.parametrize("positions", ["learned", "rotary", "relative"])
def test_a_packed_example_gives_what_it_gives_alone_whatever_its_neighbour(positions):
    run = make_run(
        "configs/bert.gin", **TINY, POSITIONS=positions, TASK_FEATURE_LENGTHS={"targets": 12}
    )
    example, neighbours = [9, 8, 7, 6], ([20, 21, 22, 23, 24], [30, 31, 32, 33, 34], None)
    rows = [
        make_rows(
            [{"targets": x} for x in (other, example) if x],
            run.model.features(),
            run.corpus.encoder.token_ids,
            True,
        )
        for other in neighbours
    ]
    batch = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    logits, pooled = mt.evaluate(logits_and_pooled(run, 3), batch)
    assert np.abs(logits[0, :5] - logits[1, :5]).max() > 0.1
    np.testing.assert_array_equal(logits[0, 5:9], logits[1, 5:9])
    assert_allclose(logits[0, 5:9], logits[2, :4], atol=1e-5)
    assert_allclose(pooled[1, 0], pooled[0, 2], atol=1e-5)  # [examples, batch, d_model]


def test_masking_follows_the_recipe_and_spares_special_tokens():
    run = make_run("configs/bert.gin", **TINY)
    ids = run.corpus.encoder.token_ids
    batch = make_rows([{"targets": [ids.bos, *[7] * 50, ids.eos]}] * 500, run.model.features(), ids)
    _, outputs = run.definition.build(
        lambda b: run.model._corrupt(b.tokens("targets"), b), run.model.features(), 500, True
    )
    corrupted, slots = mt.evaluate(outputs, batch)
    chosen = slots.any(-1)
    assert not chosen[batch["targets"] != 7].any()
    assert (corrupted == batch["targets"])[~chosen].all()
    assert chosen.sum() / (500 * 50) == pytest.approx(0.15, abs=0.01)
    shares = [np.mean(corrupted[chosen] == token) for token in (ids.mask, 7)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.02)


@pytest.mark.parametrize(("size", "published"), [("base", 109_482_240), ("large", 335_141_888)])
def test_the_published_sizes(size, published):
    run = make_run("configs/bert.gin", f"models/bert/{size}.gin")
    variables = logits_and_pooled(run, 1)[0].graph.all_variables
    count = sum(v.shape.size for v in variables if not v.name.startswith("masked_lm"))
    padding = (30592 - 30522) * run.model.transformer.d_model
    assert count - padding == published
