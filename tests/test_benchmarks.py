"""The benchmark for a GPU runs on a CPU too, and the estimate of a GPU's step adds up."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

from benchmarks.gpu_estimate import Program

BENCHMARKS = pathlib.Path(__file__).parents[1] / "benchmarks"
ABSENT = ["tensorflow", "tensorflow_datasets", "seqio", "tensorboardX"]
HLO = """
%scaled (p: bf16[1400,1000000]) -> bf16[700,1000000] {
  %p = bf16[1400,1000000]{1,0} parameter(0)
  ROOT %half = bf16[700,1000000]{1,0} slice(%p), slice={[0:700], [0:1000000]}
}

%body (x: bf16[1400,1000000]) -> bf16[1400,1000000] {
  %x = bf16[1400,1000000]{1,0} parameter(0)
  %shard = bf16[180,1000000]{1,0} constant({...})
  %start = (bf16[180,1000000]{1,0}, bf16[1800,1000000]{1,0}) all-gather-start(%shard)
  %product = bf16[1400,500]{1,0} dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  %kernel = bf16[8]{0} custom-call(%x), custom_call_target="attention"
  %done = bf16[1800,1000000]{1,0} all-gather-done(%start)
  ROOT %fusion = bf16[700,1000000]{1,0} fusion(%x), kind=kLoop, calls=%scaled
}

ENTRY %main (a: bf16[1400,1000000]) -> bf16[1400,1000000] {
  %a = bf16[1400,1000000]{1,0} parameter(0)
  ROOT %loop = bf16[1]{0} while(%a), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_the_estimate_of_a_small_program_is_what_arithmetic_gives():
    """A pass gathers for 10 ms, of which a product hides 2 and a kernel 1. It moves 2.8 GB."""
    estimate = Program(HLO).estimate()
    assert estimate.seconds == pytest.approx({"products": 6e-3, "waiting": 21e-3, "other": 3e-3})
    assert estimate.calls == {"attention": 3}


@pytest.mark.slow
def test_the_gpu_benchmark_runs_small_with_no_tensorflow_and_no_network(tmp_path, offline):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(blocked)
    finished = subprocess.run(
        [sys.executable, BENCHMARKS / "accelerator.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    errors = dict(re.findall(r"^  (\w+) +[\d.]+ +(\d\.\d{4}) +\d+$", finished.stdout, re.MULTILINE))
    assert {"plain", "blockwise", "loop"} <= set(errors)
    assert max(map(float, errors.values())) < 1e-3
    assert re.search(r"plan 1.* \d+\.\d\d +\d+\.\d\d\n", finished.stdout)
    assert re.search(r"meshtrain / PyTorch: \d", finished.stdout)
