"""What a method's samples cost: for the planner's estimate, and by the compiler."""

import jax

from meshtrain.language import Dimension, TokenFeature
from meshtrain.lowering.offload import device_bytes
from meshtrain.planning.cost.workload import Sampling, Workload
from meshtrain.planning.hardware.compiler import compile_step
from meshtrain.training.generation import programs
from meshtrain.training.run.run import Run
from meshtrain.training.run.setup import Setup


def sampling_of(setup: Setup) -> Sampling | None:
    """Every prompt and every completion is taken to be as long as it may be."""
    if not (rollouts := setup.loss.rollouts):
        return None
    definition, new_tokens = setup.definition, rollouts.decoding.new_tokens
    lengths = programs.cache_lengths(definition, {"targets": rollouts.cache_length})
    graph, cache, outputs = programs.step_graph(definition, setup.experiment.batch_size, lengths)
    prompt = {"targets": TokenFeature(Dimension("length", rollouts.prompt_length))}
    prefill, (logits, _) = programs.prefill_graph(definition, prompt, setup.data_batch_size)
    is_narrowed = definition.dtype.activation.itemsize < definition.dtype.slice.itemsize
    return Sampling(
        programs=[
            (Workload(prefill, [logits], (), {}), 1 / rollouts.steps_per_batch),
            (Workload(graph, [outputs.logits], (), {}), new_tokens / rollouts.steps_per_batch),
        ],
        held=[*cache, outputs.logits, *(x.value for x in graph.all_variables if is_narrowed)],
    )


def compiled_sampling_peak(run: Run) -> int:
    """A device's most bytes while it samples, with the training state beside the cache."""
    if not (rollouts := run.loss.rollouts):
        return 0
    model, state = run.loaded, run.train_step.abstract_state
    decoding = programs.Programs.of(
        model, run.experiment.batch_size, {"targets": rollouts.cache_length}
    )
    rows, weights = decoding.abstract_rows, decoding.abstract_weights
    tokens = jax.ShapeDtypeStruct([decoding.slots], "int32", sharding=state.step.sharding)
    step = decoding.step.lower(rows, weights, tokens, tokens)
    prefill, _, inputs = programs.prefill_program(model, {"targets": rollouts.prompt_length})
    copies = [x for name, x in weights.items() if not programs.is_as_read(x, state.variables[name])]

    def beside_its_arguments(lowered: jax.stages.Lowered) -> int:
        peak, compiled = compile_step(lowered)
        memory = compiled and compiled.memory_analysis()
        return peak - memory.argument_size_in_bytes if memory else peak

    # A prefill's results stay while their samples are written.
    running = map(beside_its_arguments, (step, prefill.lower(state.variables, inputs)))
    return device_bytes([state, rows, copies]) + sum(running)
