import jax
import jax.numpy as jnp
import pytest

import meshtrain as mt
from meshtrain.lowering.kernels.attention import KERNELS
from meshtrain.lowering.kernels.plain import Plain
from meshtrain.training.run import kernel_trial
from tests.helpers import TINY, make_run, slow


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


def does_not_compile(given):
    raise NotImplementedError("no such instruction")


@pytest.fixture
def install(monkeypatch):
    kernel_trial._passes.cache_clear()
    yield lambda change: monkeypatch.setitem(KERNELS, "native", Native(change))
    kernel_trial._passes.cache_clear()


def test_a_right_kernel_is_used(install, caplog):
    install(dict)
    assert make_run("configs/lm.gin", **TINY).lowering.attention_kernels == {"native"}
    assert "trial" not in caplog.text


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        slow(sees_across_documents, "native's output is off by"),
        (loses_a_gradient, "native's gradient of the keys is off by 100%"),
        (does_not_compile, "native does not run: NotImplementedError('no such instruction')"),
    ],
)
def test_a_wrong_kernel_gives_way_with_one_warning(install, caplog, change, fault):
    install(change)
    for _ in range(2):
        assert make_run("configs/lm.gin", **TINY).lowering.attention_kernels == {"blockwise"}
    assert caplog.text.count(fault) == 1


def test_a_wrong_kernel_that_was_named_is_refused(install):
    install(does_not_compile)
    graph = make_run("configs/lm.gin", ATTENTION_KERNEL="plain", **TINY).lowering.graph
    with pytest.raises(mt.UserError, match="ATTENTION_KERNEL: in a small trial, native does not"):
        kernel_trial.trusted_attention(graph, "native", jax.devices()[0])


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["configs/lm.gin", "configs/bert.gin"])
def test_the_gpus_kernels_pass(config):
    graph = make_run(config, ACTIVATION_DTYPE="bfloat16", **TINY).lowering.graph
    assert kernel_trial.trusted_attention(graph, "auto", jax.devices("gpu")[0]) == "auto"
