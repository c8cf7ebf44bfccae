"""Turns what the compiler and the devices raise into a message with the next thing to try."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import jax

from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.lowering.kernels.heavy import overflows_a_kernels_memory

LOST_HOST = re.compile("gloo|nccl|heartbeat|connection|unavailable", re.IGNORECASE)
_KERNEL = re.compile("mosaic|pallas|splash|triton|cudnn|tokamax", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)
_OPTION = re.compile(r"compile option|\bxla_[a-z]+_\w+\b(?![./:])|continuation fusion", re.I)
# These raise exceptions of many types, some of them private, while a kernel is lowered.
_KERNEL_MODULES = re.compile(r"(jax\.\w+\.(pallas|cudnn)|tokamax|jax_triton|triton)\b")
_QUOTED_CHARACTERS = 600

_KERNEL_ADVICE = (
    "Set ATTENTION_KERNEL=blockwise and EXPERT_KERNEL=loop, which need no fused kernel. If that "
    "works, check that jax, jaxlib and libtpu or the CUDA plugin were installed together."
)
_BLOCK_ADVICE = (
    "This is not a lack of HBM, and a smaller batch will not help. Leave ATTENTION_KERNEL and "
    "EXPERT_KERNEL as 'auto', or lower Splash.block, or raise xla_tpu_scoped_vmem_limit_kib."
)
_MEMORY_ADVICE = (
    "For a training step, raise MICROBATCHES or set REMAT=full. For weights and optimizer state, "
    "shard them with STORAGE_LAYOUT. For evaluation and decoding, lower BATCH_SIZE or the "
    "sequence length. --mode=plan with MESH_SHAPE=auto looks for a plan that fits. On a GPU, "
    "XLA_CLIENT_MEM_FRACTION sets JAX's share of the memory, which the command makes 0.9."
)
_OPTION_ADVICE = (
    "Take the option out of COMPILER_OPTIONS, XLA_FLAGS or LIBTPU_INIT_ARGS. "
    "COMPILER_OPTIONS={'its_name': None} drops one of meshtrain's own."
)
_GENERAL_ADVICE = (
    "Run the same command again, in case the fault was the device's. If it comes back, try "
    "without COMPILER_OPTIONS, XLA_FLAGS and LIBTPU_INIT_ARGS, then with "
    "ATTENTION_KERNEL=blockwise."
)


class KernelFault(Exception):
    """A kernel has failed its trial."""


def is_out_of_memory(error: Exception) -> bool:
    """Whether the work is too large for a device's main memory."""
    text = str(error)
    return bool(_OUT_OF_MEMORY.search(text)) and not overflows_a_kernels_memory(text)


def is_refusal(error: Exception) -> bool:
    """Whether another kernel, or other compiler options, might get past this error."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return not (is_out_of_memory(error) or _may_be_a_lost_host(error))
    return isinstance(error, KernelFault) or _is_from_a_kernel(error)


@contextlib.contextmanager
def explained_device_errors() -> Iterator[None]:
    """Raises `UserError` for a fault that a setting mends, and `TrainingFailed` for XLA's others.

    An error about a lost host passes unchanged, for the caller that knows of the hosts. So does
    any exception that comes from neither XLA nor a fused kernel.
    """
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if _may_be_a_lost_host(error):
            raise
        raise _explained(error) from error
    except MemoryError as error:
        raise UserError(
            f"the work does not fit in the host's memory: {quoted(error)}\n"
            "Lower BATCH_SIZE, the sequence length or MAX_EVAL_EXAMPLES."
        ) from error
    except Exception as error:
        if _is_from_a_kernel(error):
            raise _kernel_refusal(error) from error
        # An operation outside `jit` reports the same status as a ValueError.
        if type(error) is ValueError and str(error).startswith("RESOURCE_EXHAUSTED"):
            raise _explained(error) from error
        raise


def _may_be_a_lost_host(error: Exception) -> bool:
    # A report on memory quotes the names of operations, which may have any word in them.
    return bool(LOST_HOST.search(str(error))) and not str(error).startswith("RESOURCE_EXHAUSTED")


def _explained(error: Exception) -> Exception:
    text, start = str(error), quoted(error)
    if overflows_a_kernels_memory(text):
        return UserError(f"a kernel's blocks overflow the on-chip memory: {start}\n{_BLOCK_ADVICE}")
    # Only the headline: a report on memory goes on to list buffers, the kernels' among them.
    if _KERNEL.search(text.partition("\n")[0]):
        return _kernel_refusal(error)
    if _OUT_OF_MEMORY.search(text):
        return UserError(f"the work does not fit in a device's memory: {start}\n{_MEMORY_ADVICE}")
    if _OPTION.search(text):
        return UserError(f"the compiler refuses an option: {start}\n{_OPTION_ADVICE}")
    return TrainingFailed(f"the compiler or a device failed: {start}\n{_GENERAL_ADVICE}")


def _kernel_refusal(error: Exception) -> UserError:
    return UserError(f"a fused kernel cannot be compiled: {quoted(error)}\n{_KERNEL_ADVICE}")


def _is_from_a_kernel(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    return any(map(_KERNEL_MODULES.match, [type(error).__module__, *modules]))


def quoted(error: Exception) -> str:
    """The start of the error's text, which may go on for pages."""
    text = str(error).strip()
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
