import json
import os
import subprocess
import sys

import pytest

from tests.processes import free_port

# Two real hosts that take themselves for GPUs. Each case has a folder, in which each host has one.
HOST = """
import json, os, pathlib, sys
import jax
from meshtrain.cli.compile_cache import configure_compile_cache
from meshtrain.language.errors import UserError
from meshtrain.training import hosts

address, index, root = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
hosts.NFS_CACHE_SECONDS = 1
hosts.join(address, 2, index, 120)
jax.devices()
(root / str(index)).mkdir()
os.chdir(root / str(index))
outcomes = {}
for case, platform, folder in [
    ("tpu", "tpu", "own"),
    ("shared", "gpu", str(root / "shared")),
    ("not shared", "gpu", "own"),
    ("on one host", "gpu", "" if index else "own"),
    ("default", "gpu", ""),
]:
    jax.default_backend = lambda: platform
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    try:
        configure_compile_cache()
        outcomes[case] = jax.config.values["jax_enable_compilation_cache"]
    except UserError as error:
        outcomes[case] = str(error)
jax.jit(lambda x: x + 1)(1)
(root / f"{index}.json").write_text(json.dumps(outcomes))
hosts.wait()
"""


@pytest.mark.slow
def test_gpu_hosts_have_one_cache_or_none(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "default"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST, address, index, tmp_path], env=environment)
        for index in "01"
    ]
    assert [host.wait(200) for host in hosts] == [0, 0]
    for index in "01":
        outcomes = json.loads((tmp_path / f"{index}.json").read_text())
        assert (outcomes["tpu"], outcomes["shared"], outcomes["default"]) == (True, True, False)
        assert "Name a shared folder" in outcomes["not shared"]
        assert "differ in their compilation caches" in outcomes["on one host"]
    assert not list(tmp_path.glob("default/*"))
