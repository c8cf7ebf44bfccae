"""The reference cases of operations and layers. Heads and optimizers are with their own tests."""

import operator

import numpy as np
import pytest

import meshtrain as mt
from meshtrain import layers
from meshtrain.models import Embedding, Transformer
from meshtrain.models.interface import Tokens
from tests.reference.cases import check

OUT = mt.Dimension("out", 2)


def kernels(*names):
    return {f"{name}/kernel": f"{name}/kernel" for name in names}


def test_activations():
    names = "relu gelu swish leaky_relu elu selu softplus squared_relu tanh sigmoid"
    check("activations", lambda x: {name: getattr(mt, name)(x) for name in names.split()}, "a:7")


def test_broadcasting():
    names = "b_add_ab ab_add_ba ba_sub_ab ab_mul_abc ba_mul_abc abc_add_ca b_mul_ca ca_add_abc"
    operators = vars(operator) | {"div": operator.truediv, "less": operator.lt}

    def build(**x):
        parts = [name.split("_") for name in [*names.split(), "ab_div_ca", "b_less_ca"]]
        return {f"{a}_{op}_{b}": operators[op](x[a], x[b]) for a, op, b in parts}

    check("broadcast_dim_order", build, "a:2,c:4")


def test_einsum():
    def build(x, w, u):
        return {
            "default": mt.einsum([x, w]),
            "reduced_k": mt.einsum([x, w], reduced_dims=["k"]),
            "explicit": mt.einsum([x, w], ["n", "batch"]),
            "three": mt.einsum([x, w, u]),
            "new_dim": mt.einsum([u], ["extra:2", "n"]),
        }

    check("einsum_dim_order", build, "batch:2,k:2,n:2")


def test_reductions():
    def build(x):
        return {
            "sum_all": mt.reduce_sum(x),
            "sum_b": mt.reduce_sum(x, reduced_dim="b"),
            "mean_ca": mt.reduce_mean(x, output_shape=["c", "a"]),
            "max_b": mt.reduce_max(x, reduced_dim="b"),
            "min_b": mt.reduce_min(x, reduced_dim="b"),
            "logsumexp_b": mt.reduce_logsumexp(x, "b"),
            "softmax_b": mt.softmax(x, "b"),
            "logsumexp_extra_b": mt.reduce_logsumexp(x, "b", extra_logit=0.5),
        }

    check("reductions", build, "a:2,b:4")


def test_reshaping():
    def build(x):
        return {
            "reshape_ba": mt.reshape(x, ["b", "a"]),
            "transpose_ba": mt.transpose(x, ["b", "a"]),
            "renamed": mt.rename_dimension(x, "a", "z"),
            "split_b": mt.replace_dimensions(x, "b", "b1:2,b2:3"),
        }

    check("reshape_transpose", build, "a:4,b:2")


def test_order_statistics():
    def build(x):
        outputs = {"argmax": mt.argmax(x, "v"), "largest_1": mt.nth_largest_element(x, 1, "v")}
        for k in (1, 3, 5):
            pair = mt.top_k(x, "v", mt.Dimension("k", k))
            outputs[f"top{k}_values"], outputs[f"top{k}_indices"] = pair
        return outputs | {f"smallest_{n}": mt.nth_smallest_element(x, n, "v") for n in (0, 2)}

    check("top_k_nth", build, "a:3")
    check(
        "nth_smallest_int",
        lambda x: {f"smallest_{n}": mt.nth_smallest_element(x, n, "b") for n in (0, 1)},
        "a:6",
    )


def test_gather():
    def build(table, batched, ids):
        return {
            "one_hot": mt.one_hot(ids, table.shape["vocab"]),
            "gather": mt.gather(table, ids, "vocab"),
            "gather_batched": mt.gather(batched, ids, "vocab"),
            "nonzero": layers.weights_nonzero(ids),
        }

    check("gather_one_hot", build, "batch:2,vocab:4")


def test_halo_exchange():
    def build(x):
        return {
            "halo1": mt.halo_exchange(x, "blocks", "size", 1),
            "halo3_wrap": mt.halo_exchange(x, "blocks", "size", 3, wrap=True),
            "left1": mt.halo_exchange(x, "blocks", "size", (1, 0)),
        }

    check("halo_exchange", build, "blocks:4")


def test_losses():
    def build(logits, ids, soft):
        entropy = layers.softmax_cross_entropy_with_logits
        return {
            "hard": entropy(logits, ids, "vocab"),
            "hard_z": entropy(logits, ids, "vocab", 0.01),
            "soft_z": entropy(logits, soft, "vocab", 0.01),
        }

    check("softmax_cross_entropy", build, "batch:3,vocab:2")
    check(
        "sigmoid_cross_entropy",
        lambda **x: {"y": layers.sigmoid_cross_entropy_with_logits(**x)},
        "a:2",
    )


def test_dense_layers():
    check(
        "dense",
        lambda x: {"y": layers.dense(x, "h1:2,h2:3", ["r", "c"], activation=mt.relu)},
        "batch:2,r:2,h1:2",
        kernels("dense") | {"dense/bias": "dense_1/bias"},
    )
    check(
        "dense_relu_dense",
        lambda x: {"y": layers.dense_relu_dense(x, mt.Dimension("hidden", 4))},
        "batch:2,hidden:4",
        kernels("dense_relu_dense/wi", "dense_relu_dense/wo"),
    )


def test_layer_norm():
    theirs = "layer_prepostprocess/layer_norm/layer_norm_"
    weights = {f"layer_norm/{name}": theirs + name for name in ("scale", "bias")}
    check("layer_norm", lambda x: {"y": layers.layer_norm(x, "d")}, "batch:2,d:4", weights)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_batch_norm(mode):
    prefixes = {"scale": "batch_norm", "bias": "batch_norm", "moving_mean": "bn"}
    weights = {
        f"batch_norm/{name}": f"batch_norm/{prefix}_{name}"
        for name, prefix in (prefixes | {"moving_variance": "bn"}).items()
    }
    build = lambda x: {"y": layers.batch_norm(x, mode == "train")}  # noqa: E731
    check(f"batch_norm_{mode}", build, "batch:4,c:2", weights)


def test_corr():
    check("corr", lambda x: {"y": layers.corr(x, "channels")}, "batch:2,channels:3")


def test_conv1d():
    def build(x):
        return {
            "same3": layers.conv1d(x, OUT, name="same3"),
            "same4": layers.conv1d(x, OUT, 4, name="same4"),
            "valid3": layers.conv1d(x, OUT, padding="VALID", name="valid3"),
            "stride2": layers.conv1d(x, OUT, stride=2, name="stride2"),
        }

    check("conv1d", build, "batch:2,out:2", kernels("same3", "same4", "valid3", "stride2"))
    build = lambda x: {"y": layers.conv1d(x, OUT, padding="CAUSAL", name="conv2d")}  # noqa: E731
    check("conv1d_causal", build, "length:5", kernels("conv2d"))


def test_conv2d_with_blocks():
    def build(x):
        conv, both = layers.conv2d_with_blocks, {"h_blocks_dim": "hb", "w_blocks_dim": "wb"}
        return {
            "both": conv(x, OUT, (3, 5), **both, name="both"),
            "w_only": conv(x, OUT, w_blocks_dim="wb", name="w_only"),
            "stride2": conv(x, OUT, strides=(2, 2), **both, name="stride2"),
        }

    check("conv2d_with_blocks", build, "hb:2,wb:2", kernels("both", "w_only", "stride2"))


def test_conv3d():
    check("conv3d_random", lambda x: {"y": layers.conv3d(x, OUT)}, "d:2,h:3", kernels("conv3d"))
    check(
        "conv3d_bspline",
        lambda x, kernel: {f"stride{n}": mt.convolution(x, kernel, [n] * 3) for n in (1, 2)},
        "d:2,h:2,w:2",
    )
    check(
        "conv3d_transpose_bspline",
        lambda x, kernel: {"y": mt.convolution(x, kernel, [2] * 3, transposed=True)},
        "d:2,h:3",
    )


def test_dot_product_attention():
    def build(q, k, v, mask):
        return {
            "plain": layers.dot_product_attention(q, k, v, scale=1.0),
            "masked": layers.dot_product_attention(q, k, v, mask, scale=1.0),
        }

    check("dot_product_attention", build, "heads:2,length:2,memory:2")


def test_multihead_attention():
    def build(x, memory):
        dims = mt.Dimension("kv", 2), mt.Dimension("heads", 2)
        return {
            name: layers.multihead_attention(x, source, None, *dims, name=name, scale=1.0)
            for name, source in (("self", None), ("cross", memory))
        }

    axes = {"query": (1, 0, 2), "key": (1, 0, 2), "value": (1, 0, 2), "output": (0, 2, 1)}
    weights = {
        f"{name}/{part}/kernel": (f"{name}/qkvo", lambda w, i=i, order=order: w[i].transpose(order))
        for name in ("self", "cross")
        for i, (part, order) in enumerate(axes.items())
    }
    check("multihead_attention", build, "batch:2,heads:2,length:2", weights)


def test_a_whole_language_model():
    stack = Transformer(1, 4, 2, 6, 3, positions="learned", max_positions=5, scale_attention=False)
    head = Embedding(scale_hidden=True)

    def build(targets):
        positions = mt.broadcast(mt.range(targets.shape["length"]), targets.shape)
        tokens = Tokens(mt.shift(targets, 1, "length", False), mt.ones_like(targets), positions)
        x = head.embed(tokens.ids, 10, stack.model_dim)
        logits = head.logits(stack(x, tokens, training=False, causal=True)[0], 10)
        losses = layers.softmax_cross_entropy_with_logits(logits, targets, "vocab", 1e-4)
        loss = mt.reduce_mean(losses * layers.weights_nonzero(targets))
        return {"logits": mt.slice(logits, 0, 10, "vocab"), "loss": loss}

    attention, dense = "block_000/layer_000/", "block_000/layer_001/"
    weights = {
        "embedding": "embedding",
        "position_embedding": "positional_embedding",
        "norm/scale": "rms_norm/scale",
        "layer_0/attention/norm/scale": attention + "rms_norm/scale",
        "layer_0/feed_forward/norm/scale": dense + "rms_norm/scale",
        "layer_0/feed_forward/up/kernel": dense + "DenseReluDense/wi/kernel",
        "layer_0/feed_forward/down/kernel": dense + "DenseReluDense/wo/kernel",
    } | {
        f"layer_0/attention/{name}/kernel": f"{attention}SelfAttention/{name[0]}"
        for name in ("query", "key", "value", "output")
    }
    weights = {ours: (f"transformer/{theirs}", np.asarray) for ours, theirs in weights.items()}
    check("tiny_transformer_lm", build, "batch:2,d_ff:2,vocab:2", weights)
