"""Each library reads its log level once, so each test needs a new process."""

import os
import re
import subprocess
import sys

import pytest

NATIVE_LINE = re.compile(r"^[IWE]\d{4} .*", re.MULTILINE)
PREPARE = """
from meshtrain.cli.environment import prepare_process
prepare_process(cpu_devices=8)
import tensorflow as tf  # As a user's module might, before any of ours.
list(tf.data.Dataset.range(3).cache().take(1))  # It warns of a cache that was not read to its end.
"""
ON_CPUS = "import jax\ndevices = jax.devices()"
ON_GPUS = """
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware
devices = target_devices(Hardware.named("h100-8"))
"""
AWKWARD_RESHARDING = """
import jax, numpy as np
mesh = jax.sharding.Mesh(np.reshape(devices, (2, 2, 2)), ("a", "b", "c"))
before, after = (
    jax.NamedSharding(mesh, jax.P(*axes)) for axes in ([("a", "b")], [None, "c", "b"])
)
constrain = jax.lax.with_sharding_constraint
step = jax.jit(lambda x: constrain(jax.numpy.sin(constrain(2 * x, before)), after))
step.lower(jax.ShapeDtypeStruct((8, 8, 8), "float32", sharding=before)).compile()
"""


def native_lines(*code, **variables):
    variables |= {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    words = [sys.executable, "-c", "\n".join(code)]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return NATIVE_LINE.findall(done.stderr)


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(ON_CPUS, marks=pytest.mark.slow, id="cpu"),
        pytest.param(ON_GPUS, marks=pytest.mark.cuda, id="gpu"),
    ],
)
def test_xla_warns_and_tensorflow_does_not(devices):
    lines = native_lines(PREPARE, devices, AWKWARD_RESHARDING)
    assert lines
    assert all("Involuntary full rematerialization" in line for line in lines), lines


@pytest.mark.slow
def test_the_users_level_holds_for_tensorflow_too():
    lines = native_lines(PREPARE, TF_CPP_MIN_LOG_LEVEL="0")
    assert any("did not fully read the dataset" in line for line in lines)


@pytest.mark.slow
def test_a_seqio_task_trains_from_python_without_noise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = "import meshtrain as mt, sys\nmt.train('configs/bert.gin', TRAIN_STEPS=1)"
    assert not native_lines(train, "assert 'tensorflow' in sys.modules")
