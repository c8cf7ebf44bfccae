"""Compiles MaxText 0.2.7's training step for H100s, with no GPU. `beside_maxtext.py` runs it.

Usage: python maxtext_step.py FOLDER NODES [SETTING=VALUE ...], in an environment with MaxText

It reads the GPU's description from FOLDER/h100.txtpb, and writes FOLDER/maxtext.json.
The settings are those of MaxText's GPU config for Llama 3 8B, and the options those of its scripts
for A3 machines. Attention is JAX's call to cuDNN, since Transformer Engine needs a GPU.
"""

import json
import os
import pathlib
import sys
from unittest import mock

COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter")
os.environ["XLA_FLAGS"] = " ".join(f"--xla_gpu_pipeline_{name}=on" for name in COLLECTIVES)
os.environ.update(JAX_PLATFORMS="cpu", NO_GCE_CHECK="true")

import jax
import maxtext
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies
from maxtext.layers import attention_op
from maxtext.trainers.pre_train import train_compile

SETTINGS = """
    hardware=gpu compile_topology=a3 skip_jax_distributed_system=true dataset_type=synthetic
    attention=cudnn_flash_jax max_segments_per_seq=32 remat_policy=minimal_with_context
    use_iota_embed=true
"""
OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_while_loop_double_buffering": True,
    "xla_gpu_all_gather_combine_threshold_bytes": 2**27,
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**27,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**26,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    "xla_gpu_experimental_disable_binary_libraries": True,  # They need a GPU to time them on.
}


class StepIsLowered(Exception):
    """Carries the step out of MaxText, which would compile it with no options."""


def lowered_step(description: str, nodes: str, settings: list[str]) -> jax.stages.Lowered:
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology=f"{nodes}x1x8"
    )

    def fsdp_mesh(config):
        sizes = dict(zip(config.mesh_axes, config.ici_parallelism, strict=True)) | {"fsdp": -1}
        return jax.sharding.Mesh(np.reshape(topology.devices, [*sizes.values()]), config.mesh_axes)

    def hand_over(lowered, *_, **__):
        raise StepIsLowered(lowered)

    base = pathlib.Path(maxtext.__file__).parent / "configs" / "base.yml"
    arguments = ["", str(base), *SETTINGS.split(), f"compile_topology_num_slices={nodes}"]
    # JAX and MaxText ask the default backend about the GPU. These are an H100's answers.
    cudnn.check_cudnn_version = lambda: 92900
    cudnn.check_compute_capability = lambda least: float(least) <= 9
    cudnn.is_cuda_compute_capability_equal = lambda value: float(value) == 9
    attention_op._cudnn_supports_packed_layout = lambda: True
    train_compile.get_topology_mesh = fsdp_mesh
    try:
        with mock.patch.object(jax.stages.Lowered, "compile", hand_over):
            train_compile.main([*arguments, *settings])
    except StepIsLowered as carrier:
        return carrier.args[0]
    raise SystemExit("MaxText compiled no step.")


def main() -> None:
    folder, nodes, settings = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
    compiled = lowered_step((folder / "h100.txtpb").read_text(), nodes, settings).compile(OPTIONS)
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak += memory.output_size_in_bytes - memory.alias_size_in_bytes
    result = {"peak_bytes": peak, "hlo": compiled.as_text()}
    (folder / "maxtext.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
