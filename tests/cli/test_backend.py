"""Machines with an accelerator that JAX cannot use. A folder stands in for `/dev` and `/sys`."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys

import jax
import pytest

import meshtrain as mt
from meshtrain.cli import accelerators
from tests.processes import Host, free_port

TOY = ["--gin_file=configs/toy.gin", "--gin.TRAIN_STEPS=1"]
GPU = {"dev/nvidia3": ""}
COMMAND = """
import os, pathlib
from meshtrain.cli import accelerators, main

accelerators._ROOT = pathlib.Path("root")
exists = os.path.exists  # JAX looks for this one by itself.
os.path.exists = lambda path: exists("root/dev/nvidia3" if path == "/dev/nvidiactl" else path)
main.run()
"""
BROKEN_PLUGIN = {
    "broken-1.dist-info/METADATA": "Name: broken\nVersion: 1\n",
    "broken-1.dist-info/entry_points.txt": "[jax_plugins]\nxla_cuda_broken = broken\n",
    "broken.py": "def initialize():\n    raise RuntimeError('cuDNN is too old')\n",
}
# This one loads, and fails only as it makes its devices.
BUSY_PLUGIN = BROKEN_PLUGIN | {
    "broken.py": """
from jax.extend.backend import register_backend_factory

def make_client():
    raise RuntimeError("the GPU is busy")

def initialize():
    register_backend_factory("cuda", make_client, priority=500, fail_quietly=False)
"""
}
without_a_plugin = pytest.mark.skipif(
    bool(importlib.metadata.entry_points(group="jax_plugins")), reason="JAX has a real plugin"
)


def card(vendor, device, kind):
    files = {"vendor": vendor, "device": device, "class": kind}
    return {f"sys/bus/pci/devices/0000:00:04.0/{name}": f"{files[name]}\n" for name in files}


def write(folder, files):
    for name, text in files.items():
        pathlib.Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(folder, name).write_text(text)


@pytest.fixture(autouse=True)
def _in_an_empty_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(accelerators, "_ROOT", tmp_path / "root")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def _left_to_choose():
    """JAX has the CPU already, and now seems to have chosen it by itself."""
    jax.devices()
    named = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", named)


def command(*flags, status, **variables):
    """Runs the command in a new process, and returns its standard error."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    words = [sys.executable, "-c", COMMAND, *TOY, *flags]
    done = subprocess.run(words, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("files", "platform"),
    [
        (GPU, "cuda"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, "cuda"),
        (card("0x10de", "0x2330", "0x030200"), "cuda"),  # An H100 with no driver.
        (card("0x1ae0", "0x0063", "0xff0000"), "tpu"),
        (card("0x10de", "0x22a3", "0x068000"), None),  # An NVSwitch.
        (card("0x1ae0", "0x0042", "0x020000"), None),  # Google's network card.
        ({"dev/nvidiactl": "", "dev/dxg": ""}, None),  # A driver alone, and WSL on any GPU.
    ],
)
def test_an_accelerator_is_told_from_other_hardware(files, platform):
    write("root", files)
    found = accelerators.find_accelerator()
    assert (found and found.platform) == platform


@pytest.mark.usefixtures("_left_to_choose")
def test_training_and_loading_from_python_refuse_the_cpu_unless_it_is_chosen(monkeypatch):
    write("root", GPU)
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert mt.train("configs/toy.gin", "run", TRAIN_STEPS=1)["step"] == 1
    with pytest.raises(mt.UserError, match="has an NVIDIA GPU"):
        mt.train("configs/toy.gin", "run", TRAIN_STEPS=2)
    with pytest.raises(mt.UserError, match="has an NVIDIA GPU"):
        mt.load("run")


@pytest.mark.usefixtures("_left_to_choose")
def test_hiding_the_gpus_does_not_excuse_an_idle_tpu(monkeypatch):
    write("root", card("0x1ae0", "0x0063", "0xff0000"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(mt.UserError, match=r"(?s)has a TPU.*tpu extra"):
        mt.train("configs/toy.gin")


@pytest.mark.slow
@without_a_plugin
@pytest.mark.parametrize("variables", [{}, {"JAX_PLATFORMS": "cuda"}])
@pytest.mark.parametrize(
    ("plugin", "cause"),
    [({}, "is not installed"), (BROKEN_PLUGIN, "cuDNN is too old"), (BUSY_PLUGIN, "GPU is busy")],
)
def test_a_gpu_that_jax_cannot_use_stops_the_run_with_the_cause(plugin, cause, variables):
    write("root", GPU)
    write(".", plugin)
    message = command(status=2, **variables)
    assert message.startswith("meshtrain: ")
    assert all(words in message for words in (cause, "nvidia-smi", "JAX_PLATFORMS=cpu"))
    assert not pathlib.Path("runs").exists()


@pytest.mark.slow
@without_a_plugin
@pytest.mark.parametrize("plugin", [BROKEN_PLUGIN, BUSY_PLUGIN])
def test_a_mode_that_needs_no_accelerator_is_only_warned(plugin):
    write("root", GPU)
    write(".", plugin)
    assert "so it runs on the CPU" in command("--mode=inspect_data", status=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "cause"),
    [("cuda", "no cuda device"), ("cuda,cpu", "no cuda device"), ("cdua", "cpu, cuda and tpu")],
)
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="the machine has a GPU")
def test_a_named_platform_that_cannot_start_is_refused(named, cause):
    message = command(status=2, JAX_PLATFORMS=named)
    assert message.startswith(f"meshtrain: JAX cannot start JAX_PLATFORMS={named}: ")
    assert cause in message


@pytest.mark.slow
def test_one_host_that_cannot_start_ends_the_other():
    cluster = [f"--coordinator_address=127.0.0.1:{free_port()}", "--process_count=2"]
    every = [
        Host([*TOY, *cluster, f"--process_index={i}"], env=os.environ | {"JAX_PLATFORMS": named})
        for i, named in enumerate(["cpu", "cdua"])
    ]
    try:
        for host in every:
            host.ends_with(2, "JAX cannot start JAX_PLATFORMS=cdua", seconds=90)
    finally:
        for host in every:
            host.process.kill()


@pytest.mark.cuda
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="the machine has a GPU")
def test_the_real_plugin_with_no_gpu():
    first, second, *_ = command(status=0).splitlines()
    assert first == "This machine has no NVIDIA GPU, so JAX runs on the CPU."
    assert second.startswith("devices")
    assert "no cuda device" in command(status=2, JAX_PLATFORMS="cuda")
    write("root", GPU)
    assert "its CUDA plugin failed" in command(status=2)
    assert "NVIDIA" not in command(status=0, CUDA_VISIBLE_DEVICES="")
