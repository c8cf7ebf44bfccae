import math
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.lowering.kernels.triton.visibility import Reach, Tokens, block_spans
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware
from tests.helpers import make_run, needs_triton, slow_except
from tests.lowering.kernels.test_attention_kernels import (
    MASKS,
    SPLIT,
    assert_as_plain,
    attention_graph,
)


@needs_triton
@pytest.mark.smoke
@pytest.mark.parametrize("masks", slow_except(MASKS, "causal and packed"))
def test_interpreted(masks):
    """Neither the length nor the depth is one that the kernels take without padding."""
    assert_as_plain("triton", *attention_graph(600, depth=24, **MASKS[masks]), *SPLIT)


@settings(max_examples=25)
@given(
    ids=st.lists(st.integers(0, 3), min_size=24, max_size=24),
    is_sorted=st.booleans(),
    causal=st.booleans(),
    window=st.sampled_from([None, 9]),
    by_query=st.booleans(),
)
def test_a_span_skips_only_hidden_blocks_and_unmasks_only_visible_ones(
    ids, is_sorted, causal, window, by_query
):
    ids = np.array(sorted(ids, key=lambda i: i or 4) if is_sorted else ids)  # Padding comes last.
    distance = np.arange(24)[:, None] - np.arange(24)
    mask = (
        (ids[:, None] == ids)
        & (abs(distance) < (window or 24))
        & ((distance >= 0) | ~np.bool(causal))
    )
    blocks = mask.reshape(6, 4, 12, 2).transpose(*((0, 2) if by_query else (2, 0)), 1, 3)

    tokens = Tokens(np.arange(24)[None], ids[None])
    (spans,) = np.asarray(block_spans(tokens, tokens, Reach.of(causal, window), (4, 2), by_query))
    for row, (start, whole_start, whole_stop, stop) in zip(blocks, spans, strict=True):
        assert start <= whole_start <= whole_stop <= stop
        assert row[start:stop].sum() == row.sum()
        assert row[whole_start:whole_stop].all()
        if is_sorted:
            assert row[start].any()
            assert row[stop - 1].any()


@pytest.mark.cuda
def test_a_long_packed_step_has_no_array_of_length_squared():
    length = 32768
    sizes = {"NUM_LAYERS": 2, "D_MODEL": 512, "NUM_HEADS": 4, "BATCH_SIZE": 8}
    devices = target_devices(Hardware.named("h100-8"))
    run = make_run(
        "configs/lm.gin", devices=devices, TASK_FEATURE_LENGTHS={"targets": length}, **sizes
    )
    assert "targets_segments" in run.train_step.abstract_batch
    text = run.train_step.lower().compile().as_text()
    shapes = set(re.findall(r"\b(?:bf16|f32|s32|pred)\[([\d,]+)\]", text))
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < length**2 / 8


@pytest.mark.cuda
@pytest.mark.parametrize("chip", ["a100-8", "h100-8", "rtx4090-1"])
@pytest.mark.parametrize(
    ("dtype", "depth"), [("bfloat16", 64), ("bfloat16", 128), ("float16", 256), ("float32", 256)]
)
def test_every_tiling_fits_in_shared_memory(chip, dtype, depth):
    graph, outputs = attention_graph(512, dtype=dtype, depth=depth, **MASKS["packed window"])
    mesh = mt.Mesh("", target_devices(Hardware.named(chip))[:1])
    text = (
        mt.Lowering(graph, mesh, attention="triton").compile(outputs).lower({}).compile().as_text()
    )
    assert "attention_key_gradients" in text


@pytest.mark.smoke
def test_its_backend_is_imported_only_once_it_is_chosen():
    modules = "import sys, meshtrain.cli.main, meshtrain.modes.train; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", modules], capture_output=True, text=True)
    assert "meshtrain.lowering.kernels.triton.kernel" in imported.stdout
    assert "pallas.triton" not in imported.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize(
    ("dtype", "depth"), [("bfloat16", 64), ("bfloat16", 96), ("float16", 256), ("float32", 256)]
)
def test_on_a_gpu(masks, dtype, depth):
    graph, outputs = attention_graph(1000, dtype=dtype, depth=depth, **MASKS[masks])
    mesh = mt.Mesh("", jax.devices("gpu")[:1])
    found, expected = (
        mt.Lowering(graph, mesh, attention=name).compile(outputs)({})
        for name in ("triton", "plain")
    )
    for fused, plain in zip(found, expected, strict=True):
        assert_allclose(np.float32(fused), np.float32(plain), atol=0.03 * float(abs(plain).max()))
