import jax
import jax.numpy as jnp
import pytest

import meshtrain as mt
from meshtrain.lowering.kernels.attention import KERNELS
from meshtrain.lowering.kernels.experts import kernels as experts
from meshtrain.lowering.kernels.experts.tiles import TileLoop
from meshtrain.lowering.kernels.plain import Plain
from meshtrain.training.run.run import Run
from tests.helpers import TINY, make_experiment, make_run, slow


class Native(Plain):
    """A kernel of the CPU's own, which changes its operands before it attends."""

    name, platform = "native", "cpu"

    def __init__(self, change):
        self.change = change

    def lower(self, call, sharder):
        return call.on_each_device(sharder, lambda given: call.local.attend(self.change(given)))


def sees_across_documents(given):
    return given | {name: jnp.ones_like(x) for name, x in given.items() if "segments" in name}


def loses_a_gradient(given):
    return given | {"k": jax.lax.stop_gradient(given["k"])}


def forgets_late_documents(given):
    """As cuDNN would, if nothing were done about its bound."""
    return given | {name: jnp.minimum(x, 32) for name, x in given.items() if "segments" in name}


def does_not_compile(given):
    raise NotImplementedError("no such instruction")


@pytest.fixture
def install(monkeypatch):
    return lambda change: monkeypatch.setitem(KERNELS, "native", Native(change))


def test_a_right_kernel_is_used(install, caplog):
    install(dict)
    assert make_run("configs/lm.gin", **TINY).lowering.attention_kernels == {"native"}
    assert "trial" not in caplog.text


def test_the_trial_has_the_runs_own_length_and_layout(install):
    shapes = set()
    install(lambda given: shapes.add(given["q"].shape) or given)
    settings = {"BATCH_SIZE": 64, "TASK_FEATURE_LENGTHS": {"targets": 640}}
    make_run("configs/lm.gin", devices=4, MESH_SHAPE="context:2,model:2", **TINY | settings)
    assert shapes == {(2, 320, 2, 4)}


def test_inference_is_not_tried_at_the_models_whole_context(install, monkeypatch):
    lengths = set()
    install(lambda given: lengths.add(given["q"].shape[1]) or given)
    monkeypatch.setattr("meshtrain.training.run.run._LONGEST_TRIAL", 256)
    experiment = make_experiment("configs/lm.gin", **TINY, **{"Transformer.max_positions": 2**17})
    run = Run(experiment.with_the_longest_rows.model_alone, False, jax.devices()[:1])
    assert (lengths, run.model.lengths) == ({256}, {"targets": 2**17})


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        slow(sees_across_documents, "native gives a wrong output"),
        (forgets_late_documents, "native gives a wrong output"),
        (loses_a_gradient, "native gives a wrong gradient of the keys, off by 100%"),
        (does_not_compile, "native does not run: NotImplementedError: no such instruction"),
    ],
)
def test_a_wrong_kernel_gives_way_with_a_warning(install, caplog, change, fault):
    install(change)
    kernels = make_run("configs/lm.gin", **TINY).lowering.attention_kernels
    assert kernels == {"plain (native failed on this machine)"}
    assert caplog.text.count(fault) == 1


def test_a_wrong_kernel_that_was_named_is_refused(monkeypatch):
    monkeypatch.setitem(KERNELS, "triton", Native(does_not_compile))
    with pytest.raises(mt.UserError, match="in a trial, ATTENTION_KERNEL=native does not run"):
        make_run("configs/lm.gin", ATTENTION_KERNEL="triton", **TINY)


class LosesAGroup(TileLoop):
    def outer(self, x, y, bounds):
        return super().outer(x, y, bounds).at[-1].set(0)


@pytest.mark.parametrize(("products", "kept"), [slow(TileLoop, True), (LosesAGroup, False)])
def test_the_experts_kernel_is_tried_too(monkeypatch, products, kept):
    class NativeProducts(experts.Loop):
        name, platform = "native", "cpu"

        def products(self, call):
            return products()

    monkeypatch.setitem(experts.KERNELS, "native", NativeProducts())
    settings = TINY | {"CAPACITY_FACTOR": None, "MESH_SHAPE": "batch:2,expert:2"}
    run = make_run("configs/moe.gin", devices=4, **settings)
    assert (run.lowering.kernels_of(experts.EXPERT_KERNELS) == {"native"}) == kept


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["configs/lm.gin", "configs/bert.gin", "configs/moe.gin"])
def test_the_gpus_kernels_pass(config):
    settings = {"CAPACITY_FACTOR": None} if "moe" in config else {}
    assert not make_run(config, devices=jax.devices("gpu")[:1], **settings).lowering.refused
