"""Times BERT's training step in meshtrain and in hand-written JAX, in turns, on one device.

Usage: python benchmarks/bert_step.py [--gin.D_MODEL=256 ...]
"""

import statistics
import sys

import handwritten_bert
import jax
from settings import experiment_of, first_batch, stepper, timed_steps

from meshtrain.cli.environment import prepare_process
from meshtrain.training.run.run import Run

ROUNDS = 60


def main() -> None:
    prepare_process(cpu_devices=None)
    settings = " ".join(flag.removeprefix("--gin.") for flag in sys.argv[1:])
    experiment = experiment_of(f"configs/bert.gin ACTIVATION_DTYPE=float32 {settings}")
    run = Run(experiment, training=True, devices=jax.devices()[:1])
    steps = {"meshtrain": stepper(run)}

    sizes, vocab = experiment.model.transformer, run.corpus.encoder.token_ids.size
    for name, unroll in (("hand-written, scanned", False), ("hand-written, unrolled", True)):
        params = handwritten_bert.initial_params(
            sizes.num_layers, sizes.d_model, sizes.num_heads, sizes.d_ff, vocab
        )
        ours, theirs = (
            sum(x.size for x in jax.tree.leaves(tree))
            for tree in (run.train_step.abstract_state.variables, params)
        )
        if ours != theirs:
            sys.exit(f"the models differ: {ours:,} parameters against {theirs:,}")
        trainer = handwritten_bert.trainer(params, sizes.num_heads, unroll)
        steps[name] = timed_steps(*trainer, first_batch(run))

    rounds = [{name: next(each)[0] for name, each in steps.items()} for _ in range(ROUNDS)]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, medians of {ROUNDS} turns")
    for name in steps:
        seconds = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times["meshtrain"] / times[name] for times in rounds)
        print(f"{name:<24}{1000 * seconds:8.1f} ms   meshtrain / this = {ratio:.3f}")


if __name__ == "__main__":
    main()
