"""Times a LoRA step of a public model in meshtrain and in transformers with PEFT, in turns.

Usage: python benchmarks/lora_step.py [MODEL [BATCH_SIZE LENGTH]]

Each runs in a process of its own, in float32, with AdamW and rank 8 on every dense layer.
"""

import sys
from collections.abc import Callable

from in_turns import compare

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, LENGTH = map(int, sys.argv[2:4]) if sys.argv[2:] else (4, 128)
RANK = 8


def ours(before_a_step: Callable[[], None]) -> None:
    from settings import experiment_of, first_batch, timed_steps

    from meshtrain.cli.environment import prepare_process
    from meshtrain.training.run.run import Run

    prepare_process(cpu_devices=None)
    sizes = f"BATCH_SIZE={BATCH_SIZE} TASK_FEATURE_LENGTHS={{'targets':{LENGTH}}}"
    run = Run(experiment_of(f"configs/lm.gin PRETRAINED={MODEL} LORA_RANK={RANK} {sizes}"), True)
    state = run.train_step.initial_state(run.initial_variables())
    for _ in timed_steps(run.train_step.executable(), state, first_batch(run)):
        before_a_step()


def theirs(before_a_step: Callable[[], None]) -> None:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4)
    ids = torch.randint(base.config.vocab_size, (BATCH_SIZE, LENGTH))

    while True:
        before_a_step()
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    compare({"meshtrain": ours, "transformers with PEFT": theirs})
