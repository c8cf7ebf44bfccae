"""A compiler that refuses some kernels, on CPUs that pass for an accelerator."""

import dataclasses

import jax

from meshtrain.lowering.kernels.attention import KERNELS

# What real compilers say. The last names no kernel.
ERRORS = {
    "cudnn": "INTERNAL: No valid execution plans built for the cuDNN graph",
    "triton": "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 132096",
    "splash": "RESOURCE_EXHAUSTED: E1001: CompileTimeScopedVmemOom:\nUsed 97.5M of 96.0M vmem",
    "splash_512": "INTERNAL: Mosaic failed to compile TPU kernel",
    "cudnn_masked": "INTERNAL: RET_CHECK failure",
}


def refuse(monkeypatch, names, only_in_the_step=False):
    """Fails each program that has one of these kernels. Pallas interprets the others."""

    def marked(lower):
        def lower_with_a_mark(kernel, call, sharder):
            call = dataclasses.replace(call, target=call.target._replace(platform="cpu"))
            return jax.named_scope(f"kernel_{kernel.name}_mark")(lower(kernel, call, sharder))

        return lower_with_a_mark

    for kind in {type(kernel) for kernel in KERNELS.values() if "lower" in vars(type(kernel))}:
        monkeypatch.setattr(kind, "lower", marked(kind.lower))
    compile_lowered = jax.stages.Lowered.compile

    def compile_or_refuse(lowered, *arguments, **keywords):
        text = lowered.as_text(debug_info=True)
        if "jit(__call__)" in text or not only_in_the_step:
            for name in (name for name in names if f"kernel_{name}_mark" in text):
                raise jax.errors.JaxRuntimeError(ERRORS[name])
        return compile_lowered(lowered, *arguments, **keywords)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_or_refuse)
