import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas

from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.training.device_errors import explained_device_errors

pytestmark = pytest.mark.smoke


def allocate_in_a_program():
    jax.jit(lambda x: jnp.full(2**50, x))(1.0).block_until_ready()


def allocate_eagerly():
    jnp.ones(2**50).block_until_ready()


def pass_an_unknown_option():
    jax.jit(jnp.negative, compiler_options={"xla_absent": 1})(1)


def lower_a_kernel_that_mosaic_lacks():
    def kernel(x, y):
        y[...] = jnp.sort(x[...])

    x = jax.ShapeDtypeStruct((8, 128), jnp.float32)
    chip = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        jax.jit(pallas.pallas_call(kernel, x)).trace(x).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (allocate_in_a_program, "does not fit.*RESOURCE_EXHAUSTED.*MICROBATCHES"),
        (allocate_eagerly, "does not fit.*RESOURCE_EXHAUSTED.*STORAGE_LAYOUT"),
        (pass_an_unknown_option, "refuses an option.*xla_absent.*COMPILER_OPTIONS"),
        (lower_a_kernel_that_mosaic_lacks, "fused kernel.*sort.*ATTENTION_KERNEL"),
    ],
)
def test_real_errors_name_the_next_thing_to_try(fail, message):
    with pytest.raises(UserError, match=f"(?s){message}"), explained_device_errors():
        fail()


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("INTERNAL: Failed to deserialize the Mosaic module", UserError, "ATTENTION_KERNEL"),
        ("FAILED_PRECONDITION: Continuation fusion for AllGather", UserError, "an option"),
        (
            "RESOURCE_EXHAUSTED: hbm\n" + "splash_mha_fwd, vmem, skip_connection\n" * 99,
            UserError,
            "MICROBATCHES",
        ),
        (
            "RESOURCE_EXHAUSTED: E1001: CompileTimeScopedVmemOom:\nRan out of memory in space vmem",
            UserError,
            "not a lack of HBM",
        ),
        (
            "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 132096",
            UserError,
            "not a lack of HBM",
        ),
        ("INTERNAL: Core halted unexpectedly", TrainingFailed, "same command again"),
    ],
    ids=["kernel", "option", "memory", "vmem", "shared memory", "other"],
)
def test_errors_that_only_an_accelerator_raises(text, kind, message):
    with pytest.raises(kind, match=message) as raised, explained_device_errors():
        raise jax.errors.JaxRuntimeError(text)
    assert len(str(raised.value)) < 1200


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("UNKNOWN: Gloo AllReduce failed: Connection reset by peer"),
        jax.errors.JaxRuntimeError("UNAVAILABLE: a task stopped sending heartbeats"),
        UserError("ATTENTION_KERNEL: splash does not work with a bias"),
        ValueError("a bug"),
    ],
)
def test_a_lost_host_and_other_errors_pass_unchanged(error):
    with pytest.raises(type(error)) as raised, explained_device_errors():
        raise error
    assert raised.value is error
