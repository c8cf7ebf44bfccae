import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import meshtrain as mt

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def x():
    with mt.Graph():
        yield mt.constant(X, "a:2,b:3,c:4")


def test_works_at_a_prompt_with_no_graph():
    assert_array_equal(mt.evaluate(1 + 2 * mt.constant([1, 2], "a:2")), [3, 5])


def test_equal_names_of_unequal_size_are_an_error_with_both_shapes(x):
    with pytest.raises(mt.UserError, match=r"\[a=2, b=3, c=4\] and \[a=3\] disagree"):
        x + mt.zeros("a:3")


def test_a_bare_array_or_a_truth_test_is_refused(x):
    with pytest.raises(mt.UserError, match=r"mt\.constant"):
        x + np.ones(4)
    with pytest.raises(mt.UserError, match=r"mt\.where"):
        bool(x > 0)


def test_scalars_do_not_widen_bfloat16(x):
    assert (2.0 * mt.cast(x, "bfloat16") / 3).dtype == jnp.bfloat16


SIZES = {"a": 2, "b": 3, "c": 4, "d": 5}
subscripts = st.lists(st.sampled_from("abcd"), unique=True)


@settings(max_examples=25)
@given(subscripts, subscripts, st.data())
def test_einsum_is_numpys(left, right, data):
    output = data.draw(st.permutations(sorted({*left, *right})))[: data.draw(st.integers(0, 4))]
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=[SIZES[name] for name in names]) for names in (left, right)]
    with mt.Graph():
        xs = [
            mt.constant(array, {name: SIZES[name] for name in names})
            for array, names in zip(arrays, (left, right), strict=True)
        ]
        y = mt.einsum(xs, output)
    expected = np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(output)}", *arrays)
    assert_allclose(mt.evaluate(y), expected, atol=1e-4)


def test_shape_operations(x):
    first, second = mt.split(x, "c", [1, 3])
    cases = [
        (mt.concat([second, mt.transpose(first, ["c", "a", "b"])], "c"), np.roll(X, -1, 2)),
        (mt.stack(mt.unstack(x, "b"), "z", axis=-1), X.transpose(0, 2, 1)),
        (mt.slice(x, 1, 2, "b"), X[:, 1:]),
        (mt.pad(x, [1, 2], "a"), np.pad(X, [(1, 2), (0, 0), (0, 0)])),
        (mt.shift(x, 1, "c", wrap=True), np.roll(X, 1, 2)),
        (mt.shift(x, -1, "c", wrap=False), np.pad(X[..., 1:], [(0, 0), (0, 0), (0, 1)])),
        (mt.shift(x, 9, "c", wrap=False), 0 * X),
        (mt.replace_dimensions(x, ["a", "c"], "ac:8"), X.transpose(0, 2, 1).reshape(8, 3)),
        (mt.cumsum(x, "b"), X.cumsum(1)),
        (mt.cumsum(x, "b", exclusive=True), X.cumsum(1) - X),
        (mt.broadcast(mt.reduce_sum(x, ["a", "b"]), "z:2,c:4"), np.tile(X.sum((0, 1)), (2, 1))),
    ]
    for value, (_, expected) in zip(mt.evaluate([y for y, _ in cases]), cases, strict=True):
        assert_array_equal(value, expected)
    assert mt.anonymize(x).shape == mt.Shape("_a:2,_b:3,_c:4")


def test_top_k_keeps_huge_values_apart_and_gives_ties_to_the_lower_index():
    x = mt.constant([1e10, 3e10, 3e10, 2e10], "v:4")
    assert_array_equal(mt.evaluate(mt.top_k(x, "v", mt.Dimension("k", 4))[1]), [1, 2, 3, 0])


def test_any_jax_function_is_an_operation(x):
    y = mt.jax_operation(lambda array: jnp.median(array, axis=-1), [x], "a:2,b:3")
    value, (gradient,) = mt.evaluate((y, mt.gradients([y], [x])))
    assert_allclose(value, np.median(X, axis=-1))
    assert_allclose(gradient[0, 0], [0, 0.5, 0.5, 0])
    with pytest.raises(mt.UserError, match=r"test_operations.py:\d+\) returns arrays of sizes"):
        mt.jax_operation(jnp.tanh, [x], "a:2")


def test_dropout_keeps_the_mean_and_differs_by_step_seed_and_name():
    with mt.Graph() as graph:
        ones = mt.ones("batch:50,d:200")
        outputs = [mt.dropout(ones, True, rate=0.25) for _ in range(2)]
        assert mt.dropout(ones, False, rate=0.25) is ones
    run = mt.Lowering(graph).compile(outputs)
    first, second = run({}, step=0, seed=0)
    assert_allclose([first.mean(), (first == 0).mean()], [1, 0.25], atol=0.02)
    assert_array_equal(first, run({}, step=0, seed=0)[0])
    others = second, run({}, step=1, seed=0)[0], run({}, step=0, seed=1)[0], np.roll(first, 1, 0)
    for other in others:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.04


def test_the_first_nan_is_named_with_its_line_even_inside_a_loop():
    with mt.Graph():
        y = mt.repeat(lambda x: mt.log(x) - 1, mt.constant(3.0), mt.Dimension("layers", 3))
    with pytest.raises(FloatingPointError, match=r"log \[\] \(test_operations.py:\d+\)"):
        mt.evaluate(y * 2, check_nans=True)


def test_tied_extremes_share_their_gradient():
    with mt.Graph():
        x = mt.constant([[1.0, 3.0, 0.0], [3.0, 2.0, 0.5]], "a:2,b:3")
        (gradient,) = mt.gradients([mt.reduce_max(x), mt.reduce_min(x, "b")], [x])
    assert mt.evaluate(gradient).tolist() == [[0, 0.5, 1], [0.5, 0, 1]]
