"""The benchmark for a GPU runs on a CPU too."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

BENCHMARKS = pathlib.Path(__file__).parents[1] / "benchmarks"
ABSENT = ["tensorflow", "tensorflow_datasets", "seqio", "tensorboardX"]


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
