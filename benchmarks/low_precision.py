"""Compiles Llama 3 in fp8 beside bfloat16, and with QLoRA. It needs the cuda extra, and no GPU.

Usage: python benchmarks/low_precision.py [CASE ...]

The times are estimates from the compiled programs, less attention. The peaks are the compiler's.
"""

import collections
import re
import sys

from beside_maxtext import Case, ours, report

QLORA = "LORA_RANK=16 FROZEN_DTYPE=nf4 REMAT=full"
CASES = {
    "bfloat16": Case("llama3_8b", "h100-8", 1, 8192),
    "float8": Case("llama3_8b", "h100-8", 1, 8192, "MESH_SHAPE=auto MATMUL_DTYPE=float8"),
    "qlora-8b": Case("llama3_8b", "rtx4090-1", 1, 4096, QLORA),
    "qlora-70b": Case("llama3_70b", "h100-1", 1, 4096, QLORA),
}


def main() -> None:
    for name in sys.argv[1:] or CASES:
        print(f"{name}: {CASES[name].model} on {CASES[name].machines}")
        hlo, peak = ours(CASES[name])
        report("meshtrain", CASES[name].hardware, hlo, peak)
        calls = re.findall(r'custom_call_target="(__cublas[^"]*)"', hlo)
        gathers = re.findall(r"= \(*(\w+)\[[^=]* all-gather(?:-start)?\(", hlo)
        print(f"  {dict(collections.Counter(calls))}; gathers {dict(collections.Counter(gathers))}")


if __name__ == "__main__":
    main()
