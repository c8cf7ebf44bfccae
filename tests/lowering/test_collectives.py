import types

import pytest

from meshtrain.lowering.collectives import collectives
from tests.helpers import TINY, make_run

CALLED = """
%other (x: bf16[8,128]) -> bf16[8,128] {
  ROOT %x = bf16[8,128]{1,0} parameter(0)
}

%exchange (x: bf16[8,128]) -> bf16[8,128] {
  ROOT %y = bf16[8,128]{1,0:T(8,128)(2,1)S(1)} all-to-all(%x), dimensions={0}
}
"""
PAIR = "((bf16[8,128]{1,0}), bf16[8,128]{1,0}, u32[]{:S(2)}, u32[]{:S(2)})"
SPELLINGS = {
    "tiled, as on a TPU": ["%y = bf16[8,128]{1,0:T(8,128)(2,1)} all-to-all(%x), dimensions={0}"],
    "ragged": ["%y = bf16[8,128]{1,0} ragged-all-to-all(%x, %z, %a, %b, %c, %d)"],
    "start and done": [
        f"%all-to-all-start = {PAIR} all-to-all-start(%x), dimensions={{0}}",
        "%y = bf16[8,128]{1,0} all-to-all-done(%all-to-all-start)",
    ],
    "wrapped": [
        f"%s = {PAIR} async-start(%x), calls=%exchange",
        "%y = bf16[8,128]{1,0} async-done(%s), calls=%exchange",
    ],
    "fused": ["%y = bf16[8,128]{1,0} fusion(%x), kind=kCustom, calls=%exchange"],
    "in a later branch": [
        "%y = bf16[8,128]{1,0} conditional(%i, %x, %x), branch_computations={%other, %exchange}"
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_all_to_all_is_found_once_however_it_is_spelled(spelling):
    lines = [CALLED, "ENTRY %main (x: bf16[8,128]) -> bf16[8,128] {", *SPELLINGS[spelling], "}"]
    (found,) = collectives(types.SimpleNamespace(as_text=lambda: "\n".join(lines)))
    assert found[:4] == ("all-to-all", (8, 128), 2048, 1)


@pytest.mark.slow
def test_tokens_reach_their_experts_by_an_all_to_all():
    run = make_run("configs/moe.gin", devices=4, NUM_LAYERS=2, MESH_SHAPE="expert:4")
    assert "all-to-all" in {each.kind for each in collectives(run.train_step.lower().compile())}


@pytest.mark.parametrize("axes", ["batch+context", "context+batch"])
def test_an_embedding_that_is_stored_over_two_axes_is_never_replicated(capfd, axes):
    settings = {"MESH_SHAPE": "batch:2,context:2", "STORAGE_LAYOUT": f"d_model:{axes}"}
    run = make_run("configs/lm.gin", devices=4, **TINY | settings | {"NUM_LAYERS": 1})
    compiled = run.train_step.lower().compile()
    gathered = [x.sizes for x in collectives(compiled) if x.kind == "all-gather"]
    assert gathered
    assert (8, 128, 16) not in map(tuple, gathered)
    assert "Involuntary" not in capfd.readouterr().err
