import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import meshtrain as mt
from meshtrain.models import ExpertGroup, Experts
from meshtrain.training.step.terms import scalars, terms_of
from tests.helpers import TINY, collectives, make_run, synthetic_batches, train_steps, write_lines


@pytest.mark.parametrize("top_k", [1, 2])
def test_routing_by_hand(top_k):
    rng = np.random.default_rng(0)
    x, router, scales = rng.normal(size=(2, 8, 3)), rng.normal(size=(3, 4)), np.arange(1.0, 5.0)
    real = np.arange(8) < np.array([[8], [5]])
    expected, dropped, balance = np.zeros_like(x), 0, 0.0
    for row in range(2):
        taken, probabilities = np.zeros(4), softmax(x[row][real[row]] @ router, -1)
        for place, p in enumerate(probabilities):
            chosen = np.argsort(-p)[:top_k]
            for expert in chosen:
                taken[expert] += 1
                gate = p[expert] / (p[chosen].sum() if top_k > 1 else 1)
                has_room = taken[expert] <= 2 * top_k
                expected[row, place] += has_room * gate * scales[expert] * x[row, place]
                dropped += not has_room
        balance += 4 * (taken / taken.sum()) @ probabilities.mean(0) * real[row].sum() / 13

    def group(values):
        return len(values), lambda y: y * mt.constant(values, {"experts": len(values)})

    with mt.Graph() as graph:
        y = mt.layers.mixture_of_experts(
            mt.constant(x, "batch:2,length:8,d:3"),
            [group(scales[:1]), group(scales[1:])],
            "length",
            mt.constant(real, "batch:2,length:8"),
            top_k,
            capacity_factor=1.0,
            balance_weight=1.0,
        )
    y, terms = mt.evaluate((y, terms_of(graph)), variables={"router": router})
    assert dropped
    assert_allclose(y, expected, atol=1e-5)
    assert scalars(terms) == pytest.approx(
        {"loss": balance, "dropped_tokens": dropped / 13 / top_k}
    )


def test_groups_take_shares_or_counts_and_the_last_takes_the_rest():
    assert Experts(8, groups=[ExpertGroup(0.25), ExpertGroup(3), ExpertGroup(0.1)]).counts == [
        2,
        3,
        3,
    ]
    with pytest.raises(mt.UserError, match=r"would take \[8, 0\]"):
        Experts(8, groups=[ExpertGroup(8), ExpertGroup()])


@pytest.mark.slow
def test_unlike_experts_split_four_ways_give_the_one_device_losses(tmp_path):
    groups = write_lines(
        tmp_path / "groups.gin",
        [
            "Experts.groups = [@deep/ExpertGroup(), @wide/ExpertGroup()]",
            "deep/ExpertGroup.experts = 0.5",
            "deep/ExpertGroup.depth = 2",
            "wide/ExpertGroup.width = 1.5",
        ],
    )
    settings = TINY | {
        "NUM_LAYERS": 1,
        "D_FF": 20,
        "WARMUP_STEPS": 0,
        "TASK_FEATURE_LENGTHS": {"targets": 24},
    }
    whole = make_run("configs/moe.gin", groups, **settings)
    split = make_run(
        "configs/moe.gin", groups, devices=4, **settings, MESH_SHAPE="expert:4", MICROBATCHES=2
    )
    shapes = {
        name.split("feed_forward/")[-1]: shape for name, shape in split.variable_shapes.items()
    }
    assert shapes["group_0/layer_1/gate/kernel"] == "[layers=1, experts=4, d_model=16, d_ff=20]"
    assert shapes["group_1/layer_0/gate/kernel"] == "[layers=1, experts=4, d_model=16, d_ff=30]"
    batches = synthetic_batches(whole, 4)
    assert_allclose(
        train_steps(split, batches)[1], train_steps(whole, batches)[1], rtol=0, atol=1e-4
    )

    compiled = split.train_step.lower().compile()
    assert collectives(compiled, "all-to-all")
    # Nothing as large as one row's activations or one expert's kernel is ever gathered.
    assert max(map(math.prod, collectives(compiled, "all-gather")), default=0) < 16 * 20
