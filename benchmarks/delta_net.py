"""Times the forward and backward pass of a small Qwen3.5 of DeltaNet layers alone, on this CPU.

Usage: python benchmarks/delta_net.py [BATCH_SIZE LENGTH]

meshtrain and transformers take turns, in float32, each with a step of AdamW.
"""

import statistics
import sys
import time

import torch
import transformers
from settings import experiment_of, stepper

from meshtrain.cli.environment import prepare_process
from meshtrain.pretrained.matching import matching_family
from meshtrain.training.run.run import Run

BATCH_SIZE, LENGTH = map(int, sys.argv[1:3] or (2, 1024))
ROUNDS = 4
SETTINGS = (
    "configs/lm.gin models/lm/qwen3_5_9b.gin Transformer.mixers=[@GatedDeltaNet()] NUM_LAYERS=2 "
    "D_MODEL=512 D_FF=512 VOCAB_SIZE=512 GatedDeltaNet.num_heads=8 GatedDeltaNet.num_key_heads=4 "
    f"BATCH_SIZE={BATCH_SIZE} TASK_FEATURE_LENGTHS={{'targets':{LENGTH}}}"
)


def main() -> None:
    prepare_process(cpu_devices=None)
    run = Run(experiment_of(SETTINGS), True)
    config = transformers.AutoConfig.for_model(**matching_family(run.model, 512)[1])
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(512, (BATCH_SIZE, LENGTH))

    def their_step() -> float:
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    our_steps = stepper(run)
    rounds = [(next(our_steps)[0], their_step()) for _ in range(1 + ROUNDS)][1:]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"meshtrain {ours:.2f} s, transformers {theirs:.2f} s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
