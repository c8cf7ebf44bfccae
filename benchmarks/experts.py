"""Measures one layer of gated experts on one device.

Usage: python benchmarks/experts.py growth|layer|products [--sizes NAME ...] [--tiles TILES ...]

    growth      The compiler's memory and FLOPs at ten times the length. Nothing is run.
    layer       Its time, beside a dense layer with the same arithmetic and experts in plain JAX.
    products    The three grouped products, beside batched products of equal groups.

`--tiles 128,256,128,8,3` tries other fields for `TritonTiles`, in `products` on a GPU.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import meshtrain as mt
from meshtrain.lowering.kernels.experts.kernel import Products
from meshtrain.lowering.kernels.experts.tiles import TileLoop
from meshtrain.lowering.kernels.experts.triton_tiles import TritonTiles

ROUNDS = 7
ON_CPU = jax.default_backend() == "cpu"
DTYPE = "float32" if ON_CPU else "bfloat16"


class Sizes(NamedTuple):
    batch: int
    length: int
    d_model: int
    d_ff: int
    experts: int
    top_k: int


SIZES = {
    "small": Sizes(4, 512, 256, 512, 8, 2),
    "mixtral": Sizes(4, 4096, 4096, 14336, 8, 2),  # Mixtral 8x7B
    "qwen3": Sizes(4, 4096, 2048, 768, 128, 8),  # Qwen3 30B-A3B
}


def gated(x: mt.Tensor, d_ff: int, expert_dims: Any = ()) -> mt.Tensor:
    dense = functools.partial(mt.layers.dense, expert_dims=expert_dims, use_bias=False)
    hidden = mt.swish(dense(x, {"d_ff": d_ff}, name="gate")) * dense(x, {"d_ff": d_ff}, name="up")
    return dense(hidden, x.shape["d_model"], name="down")


def experts_layer(sizes: Sizes, capacity_factor: float | None) -> Callable[..., mt.Tensor]:
    group = sizes.experts, functools.partial(gated, d_ff=sizes.d_ff, expert_dims="experts")
    return lambda x: mt.layers.mixture_of_experts(
        x, [group], "length", mt.ones(x.shape - "d_model", bool), sizes.top_k, capacity_factor
    )


def lowered(sizes: Sizes, layer: Callable[..., mt.Tensor]) -> tuple[mt.Lowering, Any]:
    """The layer as a JAX function of its variables. Its input is one, so as to have a gradient."""
    with mt.Graph(mt.VariableDType(DTYPE, DTYPE, DTYPE)) as graph:
        shape = {"batch": sizes.batch, "length": sizes.length, "d_model": sizes.d_model}
        y = layer(mt.get_variable("x", shape, initializer=jax.nn.initializers.normal(1)))
    lowering = mt.Lowering(graph, mt.Mesh("", jax.devices()[:1]))
    return lowering, lowering.function(y)


def with_backward_pass(forward: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda variables: jnp.square(forward(variables).astype("float32")).sum())


def plain_jax(top_k: int, variables: dict[str, jax.Array]) -> jax.Array:
    """The usual way to drop no token: one sort of the whole batch, and `ragged_dot`."""
    x, router = jax.lax.collapse(variables["x"], 0, 2), variables["router"]
    logits = jnp.dot(x, router, preferred_element_type="float32")
    gates, choices = jax.lax.top_k(jax.nn.softmax(logits), top_k)
    order = jnp.argsort(choices.ravel())
    counts = jnp.bincount(choices.ravel(), length=router.shape[1])

    def dense(rows: jax.Array, name: str) -> jax.Array:
        return jax.lax.ragged_dot(rows, variables[f"{name}/kernel"], counts)

    rows = x[order // top_k]
    rows = dense(jax.nn.swish(dense(rows, "gate")) * dense(rows, "up"), "down")
    results = rows[jnp.argsort(order)].reshape(len(x), top_k, -1)
    gates = (gates / gates.sum(-1, keepdims=True)).astype(x.dtype)
    return jnp.einsum("tk,tkd->td", gates, results).reshape(variables["x"].shape)


def median_seconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Takes the calls in turns. A turn on an accelerator is ten calls, to hide their launches."""
    repeats = 1 if ON_CPU else 10
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                result = call()
            jax.block_until_ready(result)
            turns[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(seconds[1:]) for name, seconds in turns.items()}


def growth(sizes: Sizes) -> None:
    cases = {
        "training, capacity factor 1.25": (1.25, with_backward_pass),
        "training, no dropping": (None, with_backward_pass),
        "evaluation": (None, lambda forward: forward),
    }
    for name, (capacity_factor, as_step) in cases.items():
        figures = []
        for length in (sizes.length // 2, 10 * sizes.length // 2):
            row = sizes._replace(batch=1, length=length)
            lowering, forward = lowered(row, experts_layer(row, capacity_factor))
            step = jax.jit(as_step(forward)).lower(lowering.abstract_variables).compile()
            memory = step.memory_analysis().temp_size_in_bytes
            figures.append((length, memory, step.cost_analysis()["flops"]))
        (short, memory, flops), (long, long_memory, long_flops) = figures
        print(
            f"  {name:31} length {short} to {long}: temporaries {memory / 1e6:.1f} MB to "
            f"{long_memory / 1e6:.1f} MB, x{long_memory / memory:.2f}; "
            f"FLOPs x{long_flops / flops:.2f}"
        )


def layer(sizes: Sizes) -> None:
    lowering, dropless = lowered(sizes, experts_layer(sizes, None))
    wide, dense = lowered(sizes, functools.partial(gated, d_ff=sizes.top_k * sizes.d_ff))
    variables = lowering.initialize()
    cases = {
        "dense layer": (dense, wide.initialize()),
        "no dropping": (dropless, variables),
        "capacity factor 1.25": (lowered(sizes, experts_layer(sizes, 1.25))[1], variables),
    }
    # Off a TPU, `ragged_dot` makes a copy of every row for every expert.
    copies = sizes.batch * sizes.length * sizes.top_k * sizes.experts
    if jax.default_backend() == "tpu" or copies * max(sizes.d_model, sizes.d_ff) < 2**32:
        cases["plain JAX"] = functools.partial(plain_jax, sizes.top_k), variables
        ours, theirs = (jax.jit(f)(variables) for f in (dropless, cases["plain JAX"][0]))
        ours, theirs = np.float32(ours), np.float32(theirs)
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(f"  relative difference from plain JAX: {error:.1e}")

    for title, as_step in [("forward", lambda forward: forward), ("training", with_backward_pass)]:
        calls = {name: functools.partial(jax.jit(as_step(f)), v) for name, (f, v) in cases.items()}
        times = median_seconds(calls)
        for name, seconds in times.items():
            ratio = seconds / times["dense layer"]
            print(f"  {title:9} {name:21} {1e3 * seconds:8.2f} ms, x{ratio:.2f}", flush=True)


def products(sizes: Sizes, kernels: list[Products]) -> None:
    rows, experts = sizes.batch * sizes.length * sizes.top_k, sizes.experts
    counts = np.random.default_rng(0).multinomial(rows, np.full(experts, 1 / experts))
    bounds = jnp.cumulative_sum(jnp.asarray(counts), include_initial=True)
    shapes = (rows, sizes.d_model), (experts, sizes.d_model, sizes.d_ff), (rows, sizes.d_ff)
    x, w, y = (jax.random.normal(jax.random.key(0), shape, DTYPE) for shape in shapes)
    even_x, even_y = (array.reshape(experts, -1, array.shape[1]) for array in (x, y))

    def call(function: Callable[..., jax.Array], *arrays: jax.Array) -> Callable[[], jax.Array]:
        return functools.partial(jax.jit(function), *arrays)

    batched = {
        "x w": call(jnp.matmul, even_x, w),
        "y w^T": call(lambda y, w: y @ w.mT, even_y, w),
        "x^T y": call(lambda x, y: x.mT @ y, even_x, even_y),
    }
    teraflops = 2 * rows * sizes.d_model * sizes.d_ff / 1e12
    for kernel in kernels:
        grouped = {
            "x w": call(functools.partial(kernel.multiply, transposed=False), x, w, bounds),
            "y w^T": call(functools.partial(kernel.multiply, transposed=True), y, w, bounds),
            "x^T y": call(kernel.outer, x, y, bounds),
        }
        print(f"  {type(kernel).__name__} {vars(kernel) or ''}")
        for name in grouped:
            ours, peer = median_seconds({"ours": grouped[name], "peer": batched[name]}).values()
            print(
                f"    {name:6} {teraflops / ours:7.2f} TFLOP/s, batched {teraflops / peer:7.2f}, "
                f"x{peer / ours:.2f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("benchmark", choices=["growth", "layer", "products"])
    default_sizes = ["small"] if ON_CPU else ["mixtral", "qwen3"]
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=default_sizes)
    parser.add_argument("--tiles", nargs="+", default=[])
    arguments = parser.parse_args()
    device = jax.devices()[0]
    kernels: list[Any] = [TritonTiles(*map(int, text.split(","))) for text in arguments.tiles]
    benchmarks: dict[str, Callable[[Sizes], None]] = {
        "growth": growth,
        "layer": layer,
        "products": functools.partial(
            products, kernels=kernels or [TileLoop() if ON_CPU else TritonTiles()]
        ),
    }
    for name in arguments.sizes:
        print(f"{name} in {DTYPE} on {device.device_kind}: {SIZES[name]}")
        benchmarks[arguments.benchmark](SIZES[name])


if __name__ == "__main__":
    main()
