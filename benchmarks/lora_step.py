"""Times a LoRA step of a public model in meshtrain and in transformers with PEFT, in turns.

Usage: python benchmarks/lora_step.py [MODEL [BATCH_SIZE LENGTH]]

Each runs in a process of its own, in float32, with AdamW and rank 8 on every dense layer.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, LENGTH = map(int, sys.argv[2:4]) if sys.argv[2:] else (4, 128)
RANK, ROUNDS = 8, 5

Step = Callable[[], Any]


def ours() -> Step:
    from settings import experiment_of, first_batch, timed_steps

    from meshtrain.cli.environment import prepare_process
    from meshtrain.training.run.run import Run

    prepare_process(cpu_devices=None)
    sizes = f"BATCH_SIZE={BATCH_SIZE} TASK_FEATURE_LENGTHS={{'targets':{LENGTH}}}"
    run = Run(experiment_of(f"configs/lm.gin PRETRAINED={MODEL} LORA_RANK={RANK} {sizes}"), True)
    state = run.train_step.initial_state(run.initial_variables())
    return timed_steps(run.train_step.executable(), state, first_batch(run)).__next__


def theirs() -> Step:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4)
    ids = torch.randint(base.config.vocab_size, (BATCH_SIZE, LENGTH))

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def serve(make: Callable[[], Step], pipe: Connection) -> None:
    step = make()
    while pipe.recv():
        start = time.perf_counter()
        step()
        pipe.send(time.perf_counter() - start)
    pipe.send(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def main() -> None:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, make in {"meshtrain": ours, "transformers with PEFT": theirs}.items():
        pipes[name], other_end = context.Pipe()
        context.Process(target=serve, args=(make, other_end), daemon=True).start()
        other_end.close()

    def ask(name: str, to_step: bool) -> float:
        time.sleep(0.25)  # For the last one's threads to stop spinning.
        pipes[name].send(to_step)
        return pipes[name].recv()

    rounds = [{name: ask(name, True) for name in pipes} for _ in range(1 + ROUNDS)][1:]
    for name in pipes:
        seconds = statistics.median(times[name] for times in rounds)
        print(f"{name:<24}{seconds:6.2f} s a step{ask(name, False) / 1e9:7.2f} GB at the peak")


if __name__ == "__main__":
    main()
