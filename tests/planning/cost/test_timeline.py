"""The time of a compiled step, against arithmetic on small programs."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import meshtrain as mt
from meshtrain.lowering.hlo import Instruction
from meshtrain.planning.cost.compiled.instructions import groups
from meshtrain.planning.cost.compiled.timeline import timeline
from meshtrain.planning.hardware.machines import Hardware

CHIP = mt.Chip(
    name="round",
    device_kind="",
    flops=1e12,
    memory_bytes=1e12,
    memory_bandwidth=1e12,
    link_bandwidth=1e9,
    island_bandwidth=1e8,
    host_bandwidth=1e9,
    island_size=2,
    efficiency=1,
    attention_efficiency=0.5,
    hop_seconds=0,
    kernel_seconds=0,
)
LOOP = """
%halved (p: bf16[1000,1000000]) -> bf16[500,1000000] {
  %p = bf16[1000,1000000]{1,0} parameter(0)
  ROOT %half = bf16[500,1000000]{1,0} slice(%p), slice={[0:500], [0:1000000]}
}

%body (x: bf16[1000,1000000]) -> bf16[1000,1000000] {
  %x = bf16[1000,1000000]{1,0} parameter(0)
  %w = bf16[1000,1000]{1,0} constant({...})
  %shard = bf16[10000000]{0} constant({...})
  %start = (bf16[10000000]{0}, bf16[20000000]{0}) all-gather-start(%shard), replica_groups=GROUPS, x
  %product = bf16[1000,1000]{1,0} dot(%w, %w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  %kernel = bf16[8]{0} custom-call(%w), custom_call_target="k", a={attention_flops="1500000000"}
  %done = bf16[20000000]{0} all-gather-done(%start)
  ROOT %fusion = bf16[500,1000000]{1,0} fusion(%x), kind=kLoop, calls=%halved
}

ENTRY %main (a: bf16[1000,1000000]) -> bf16[1000,1000000] {
  %a = bf16[1000,1000000]{1,0} parameter(0)
  ROOT %loop = bf16[1]{0} while(%a), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""
OFFLOAD = """
ENTRY %main (a: f32[1000000]) -> f32[1000000] {
  %a = f32[1000000]{0} parameter(0)
  %start = (f32[1000000]{0:S(5)}, f32[1000000]{0}, u32[]) copy-start(%a)
  ROOT %done = f32[1000000]{0:S(5)} copy-done(%start)
}
"""


@pytest.mark.parametrize(("pairs", "gather"), [("{{0,1},{2,3}}", 0.02), ("{{0,2},{1,3}}", 0.2)])
def test_a_gather_takes_its_links_time_less_what_hides_it(pairs, gather):
    found = timeline(LOOP.replace("GROUPS", pairs), Hardware(CHIP, 4))
    each_pass = {"products": 2e-3, "attention": 3e-3, "other": 2e-3, "waiting": gather - 5e-3}
    assert found.seconds == pytest.approx({kind: 3 * x for kind, x in each_pass.items()})
    assert found.calls == {"k": 3}


def test_a_copy_to_the_host_takes_that_links_time():
    assert timeline(OFFLOAD, Hardware(CHIP, 1)).seconds == pytest.approx({"waiting": 4e-3})


@pytest.mark.parametrize(
    "spelling",
    [
        "{{0,2},{1,3},{4,6},{5,7}}",
        "[4,2]<=[2,2,2]T(0,2,1)",
        "mesh['x'=2,'y'=2,'z'=2] {'y'}",
        "mesh['x'=2,'y'=4] {'y':(1)2}",
        "mesh['x'=4,'y'=2] {'x':(2)2}",
        "mesh['x'=4,'y'=2], device_ids=([2,2,2]T(0,2,1)) {'y'}",
    ],
)
def test_each_spelling_gives_the_same_groups(spelling):
    collective = Instruction("all-reduce", [], [], [], f", replica_groups={spelling}, to_apply=%a")
    assert groups(collective, 8).tolist() == [[0, 2], [1, 3], [4, 6], [5, 7]]


def test_the_flops_of_a_real_program_are_xlas_own_count():
    def network(images, kernel, weights):
        features = jax.lax.conv(images, kernel, (1, 1), "VALID")
        return features.reshape(4, -1) @ weights

    shapes = (4, 8, 18, 18), (16, 8, 3, 3), (16 * 16 * 16, 32)
    compiled = jax.jit(network).lower(*map(jnp.ones, shapes)).compile()
    chip = dataclasses.replace(CHIP, memory_bandwidth=1e30)
    seconds = timeline(compiled.as_text(), Hardware(chip, 1)).seconds["products"]
    assert seconds * chip.flops == pytest.approx(compiled.cost_analysis()["flops"])
