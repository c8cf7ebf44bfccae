"""Times a DPO step, or a whole GRPO step, of SmolLM2-135M in meshtrain and in TRL, in turns.

Usage: python benchmarks/beside_trl.py dpo|grpo ROWS.json [PROMPTS NEW_TOKENS]

The rows have `instruction`, `input`, `chosen` and `rejected`. Each trainer has its own defaults,
but for float32. A DPO step has the first 8 pairs. A GRPO step has 8 samples for each of the first
prompts: by default one prompt and up to 512 tokens, as in TRL.
"""

import json
import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from in_turns import compare

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS, SAMPLES = 8, 8
PROMPTS, NEW_TOKENS = map(int, sys.argv[3:] or (1, 512))
IS_DPO = sys.argv[1] == "dpo"


def rows() -> list[dict[str, Any]]:
    def turn(role: str, content: str) -> list[dict[str, str]]:
        return [{"role": role, "content": content.strip()}]

    return [
        {"prompt": turn("user", f"{row['instruction']} {row['input']}")}
        | {side: turn("assistant", row[side]) for side in ("chosen", "rejected") if IS_DPO}
        for row in json.loads(pathlib.Path(sys.argv[2]).read_text())[: PAIRS if IS_DPO else PROMPTS]
    ]


def brevity(completions: list[Any], **_: Any) -> list[float]:
    return [-len(completion[0]["content"]) / 100 for completion in completions]


def ours(before_a_step: Callable[[], None]) -> None:
    import itertools

    import gin
    import jax
    from settings import experiment_of

    from meshtrain.cli.environment import prepare_process
    from meshtrain.training.run.run import Run

    prepare_process(cpu_devices=None)
    gin.external_configurable(brevity)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(rows(), file)
        file.flush()
        line = f"configs/{sys.argv[1]}.gin PRETRAINED={MODEL} MIXTURE_OR_TASK_NAME=None "
        line += f"TRAIN_FILE={file.name} "
        if IS_DPO:  # As many rows as the pairs pack into.
            line += f"BATCH_SIZE={Run(experiment_of(line), True).corpus.dataset.sizes()[0].rows}"
        else:
            line += f"REWARDS=[@brevity] BATCH_SIZE={PROMPTS * SAMPLES} "
            line += f"MAX_DECODE_LENGTH={NEW_TOKENS} TASK_FEATURE_LENGTHS={{'targets':64}}"
        run = Run(experiment_of(line), True)
        stream = run.corpus.stream(run.data_batch_size, shards=1)
    step, state = run.train_step.executable(), run.train_step.initial_state(run.initial_variables())
    for number in itertools.count():
        before_a_step()
        batch = run.placed(run.prepared(stream.read()[0], state.variables, number))
        state = jax.block_until_ready(step(state, batch))[0]


def theirs(before_a_step: Callable[[], None]) -> None:
    import datasets
    import transformers
    import trl

    class Pause(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            before_a_step()

    shared = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    shared |= {"output_dir": tempfile.gettempdir(), "save_strategy": "no", "max_steps": 1000}
    shared |= {"logging_strategy": "no", "model_init_kwargs": {"dtype": "float32"}}
    given = {"train_dataset": datasets.Dataset.from_list(rows()), "callbacks": [Pause()]}
    if IS_DPO:
        config = trl.DPOConfig(**shared, per_device_train_batch_size=PAIRS)
        trl.DPOTrainer(MODEL, args=config, **given).train()
    else:
        sizes = {"num_generations": SAMPLES, "max_completion_length": NEW_TOKENS}
        config = trl.GRPOConfig(**shared, **sizes, per_device_train_batch_size=PROMPTS * SAMPLES)
        trl.GRPOTrainer(MODEL, brevity, args=config, **given).train()


if __name__ == "__main__":
    compare({"meshtrain": ours, "TRL": theirs}, rounds=3)
