import gc
import json
import os
import socket
import types
import uuid

# Set before JAX loads, and inherited by child processes. No test may probe for a cloud.
os.environ.update(
    JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"),
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    TPU_SKIP_MDS_QUERY="1",
    TPU_LOG_DIR="disabled",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    ALLOW_MULTIPLE_LIBTPU_LOAD="true",
)

import pathlib

import hypothesis
import jax
import pytest

from meshtrain.cli.environment import prepare_process
from meshtrain.cli.main import main

# XLA's earlier emitters compile in two thirds of the time. Later releases have only the new ones.
USERS_XLA_FLAGS = os.environ.get("XLA_FLAGS", "")
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {USERS_XLA_FLAGS}"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _process(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("compilation_cache"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    os.environ["MESHTRAIN_STORES"] = str(tmp_path_factory.mktemp("stores"))
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    jax.config.update("jax_num_cpu_devices", 8)
    prepare_process(cpu_devices=None)
    jax.devices()  # XLA reads its flags now.


@pytest.fixture(scope="module", autouse=True)
def _collect_quickly():
    """JAX's caches grow with every test, and each full collection would walk them all again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _forget_timings():
    """One test's `--mode=tune` must not correct another's plans."""
    yield
    cache = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    for path in cache.glob("meshtrain-timings-*"):
        path.unlink()


@pytest.fixture(autouse=True)
def _compile_quickly(request, monkeypatch):
    """Most tests spend their time in LLVM, on programs that run for a millisecond."""
    is_heavy = any(map(request.node.get_closest_marker, ("optimized", "tpu", "pretrained", "gpu")))
    jax.config.update("jax_disable_most_optimizations", not is_heavy)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(not is_heavy))
    if is_heavy:  # Its child processes compile as a user's do.
        monkeypatch.setenv("XLA_FLAGS", USERS_XLA_FLAGS)


@pytest.fixture
def offline(monkeypatch):
    """Sends any download to a closed port on loopback."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        yield


@pytest.fixture(scope="session")
def emulator():
    """One for the whole process, since TensorStore reads its address only once."""
    from tests.emulator import running_emulator

    with running_emulator() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(emulator):
    """An empty folder in the emulated bucket, as `gs://...`."""
    return f"gs://bucket/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def s3_port():
    from tests.emulator import environment_for, running_s3

    with running_s3() as port, pytest.MonkeyPatch.context() as patch:
        for name, value in environment_for("s3", port).items():
            patch.setenv(name, value)
        yield port


@pytest.fixture(params=["gs", "s3"])
def any_bucket(request):
    """As `bucket`, once in each kind."""
    request.getfixturevalue("emulator" if request.param == "gs" else "s3_port")
    return f"{request.param}://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs the command in this process and in an empty folder. Keywords are gin settings."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, devices=1, status=0, **settings):
        flags = [f"--gin.{name}={value}" for name, value in settings.items()]
        capfd.readouterr()
        code = main([*arguments, *flags, f"--cpu_devices={devices}"])
        out, err = capfd.readouterr()
        assert code == status, err
        rows = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
        return types.SimpleNamespace(out=out, err=err, rows=rows)

    return run
