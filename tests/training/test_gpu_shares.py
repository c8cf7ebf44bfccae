import os
import shutil
import subprocess
import sys

import pytest

from meshtrain.language.errors import UserError
from meshtrain.training.gpu_shares import share_gpus
from tests.processes import free_port

# A stand-in for NVIDIA's driver. Each letter of $GPUS is a GPU.
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return *getenv("GPUS") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("GPUS")); return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { uuid[15] = getenv("GPUS")[device]; return 0; }
"""
TASK = """
import jax
from meshtrain.language.errors import UserError
from meshtrain.training import hosts

try:
    hosts.join(None, None, None, 120)
    print(jax.config.values["jax_cuda_visible_devices"])
except UserError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("visible", "shares"),
    [
        (["abcd", "efgh"], [[0, 1, 2, 3], [0, 1, 2, 3]]),
        (["abcd", "efgh", "abcd", "efgh"], [[0, 1], [0, 1], [2, 3], [2, 3]]),
        (["ab", "ab"], [[0], [1]]),
        (["ab", "ba"], [[0], [0]]),
        (["a", "b"], [[0], [0]]),
        (["", "", "ab"], [[], [], [0, 1]]),
    ],
)
def test_every_gpu_goes_to_one_process(visible, shares):
    assert share_gpus(visible) == shares


@pytest.mark.parametrize(
    ("visible", "message"),
    [
        (["abcdefgh"] * 3, "3 processes .* 8 visible .*: 1, 2, 4, 8"),
        (["a", "a"], "2 processes .* 1 visible"),
        (["ab", "bc"], "some of the same GPUs"),
    ],
)
def test_gpus_that_cannot_be_shared_evenly_are_refused(visible, message):
    with pytest.raises(UserError, match=message):
        share_gpus(visible)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler")
@pytest.mark.parametrize(
    ("visible", "variables", "expected"),
    [
        (["abcdefgh"], {}, ["0,1,2,3,4,5,6,7"]),
        (["abcd", "abcd"], {}, ["0,1", "2,3"]),
        (["a", "b"], {}, ["0", "0"]),
        (["abcd"], {"JAX_LOCAL_DEVICE_IDS": "1,2"}, ["1,2"]),
        (["abc", "abc"], {}, ["2 processes on one node cannot share its 3 visible GPU(s)"] * 2),
    ],
)
def test_slurm_tasks_tell_jax_their_gpus(tmp_path, visible, variables, expected):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    port = free_port()
    job = os.environ | variables | {"LD_LIBRARY_PATH": str(tmp_path), "JAX_PLATFORMS": "cuda"}
    job |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost"}
    job |= {"SLURM_NTASKS": str(len(visible)), "JAX_COORDINATOR_PORT": str(port)}
    job |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", TASK],
            env=job | {"GPUS": gpus, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, gpus in enumerate(visible)
    ]
    try:
        outputs = [task.communicate(timeout=200)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [output.strip().partition(" evenly")[0] for output in outputs] == expected
    assert not any(task.returncode for task in tasks)
