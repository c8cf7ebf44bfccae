"""Random graphs of the language's operations, for property tests."""

import meshtrain as mt
from meshtrain import layers

DIMENSIONS = mt.Shape("batch:8,a:4,b:8,c:4,d:12")


def random_graph(rng, operations):
    """A graph with the placeholder `x`, and its output."""

    def pick(items):
        items = list(items)
        return items[rng.integers(len(items))]

    def new(x):
        return pick(DIMENSIONS - x.shape)

    def own(x):
        return pick(x.shape - "batch")

    def looped(loop):
        def block(x):
            return x + mt.tanh(layers.dense(layers.dense(x, new(x)), x.shape[-1]))

        return lambda x: loop(block, x, mt.Dimension(f"passes_{len(graph.operations)}", 2))

    def sorted_along(x):
        dim = own(x)
        return mt.top_k(x, dim, dim._replace(name=f"rank_{len(graph.operations)}"))[0]

    def gathered(x):
        dim = own(x)
        return mt.gather(x, mt.random_uniform([new(x)], -1, dim.size + 1, "int32"), dim)

    def resized(x):
        dim = own(x)
        return mt.slice(mt.concat([x, mt.pad(x, [4, 4], dim)], dim), 3, dim.size, dim.name)

    def batch_first(x):
        return mt.transpose(x, ["batch", *(x.shape - "batch")])

    steps = [
        lambda x: layers.dense(x, new(x), own(x), activation=mt.tanh),
        lambda x: layers.conv1d(x, new(x), pick([2, 3]), padding=pick(["SAME", "CAUSAL"])),
        lambda x: layers.layer_norm(x, own(x)),
        lambda x: layers.batch_norm(x, True, epsilon=0.1),
        lambda x: layers.dot_product_attention(
            x, *[mt.rename_dimension(x, x.shape[-2], f"memory_{x.shape[-2].name}")] * 2, causal=True
        ),
        lambda x: x * mt.softmax(x, own(x)),
        lambda x: x - mt.reduce_max(x, own(x)),
        lambda x: mt.cumsum(x, own(x), exclusive=True) / 2,
        lambda x: mt.shift(x, pick([-5, -1, 2]), pick(x.shape), wrap=pick([True, False])),
        lambda x: mt.dropout(x, True, rate=0.3),
        lambda x: mt.reshape(x, x.shape.dims[::-1]),
        lambda x: mt.recompute_grad(mt.gelu, [x]),
        looped(mt.repeat),
        looped(mt.scan),
        sorted_along,
        gathered,
        resized,
    ]
    with mt.Graph() as graph:
        x = mt.placeholder("x", DIMENSIONS.dims[:3])
        for _ in range(operations):
            x = pick(steps)(x)
            # Keeps ties, whose subgradient rounding may decide, from every later step.
            x = batch_first(x + mt.random_normal(x.shape, stddev=0.1))
    return graph, x
