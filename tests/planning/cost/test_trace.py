import meshtrain as mt
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.planning.cost.tracing.trace import Trace
from meshtrain.planning.cost.workload import Workload


def test_the_example_at_the_head_of_the_module():
    with mt.Graph() as graph:
        x, w = mt.placeholder("x", "batch:8,d:4"), mt.get_variable("w", "d:4,hidden:16")
        loss = mt.reduce_sum(mt.einsum([x, w], "batch:8,hidden:16"))
    trace = Trace(Workload.of(graph, [loss]), "none", "list", Target("cpu", attention="auto"))

    lives = {(b.name.split(" [")[0], b.when): (b.bytes, *life) for b, life in trace.lives.items()}
    assert lives["x", "always"] == (128, 0, 8)
    assert lives["w", "gathered"] == (256, 1, 3)
    assert lives["einsum", "always"] == (512, 2, 4)
    assert lives["gradient of einsum", "always"] == (512, 4, 6)
    assert lives["gradient of w", "always"] == (256, 6, 8)

    work = [(item.flops, sum(size for _, size in item.traffic)) for item in trace.work]
    assert work == [(0, 1024), (1024, 896), (0, 516), (0, 1028), (1024, 1792)]
    exchanges = [(exchange.kind, exchange.bytes) for exchange in trace.exchanges]
    forward, backward = exchanges[:3], exchanges[3:]
    assert forward == [("move", 256), ("reduce", 512), ("reduce", 4)]
    assert backward == [("move", 256), ("reduce", 256)]
