"""Times greedy decoding of GPT-2 in meshtrain and in transformers, in turns, on this CPU.

Usage: python benchmarks/decoding.py [--gin.NAME=VALUE ...]
"""

import statistics
import sys
import time

import torch
import transformers

from meshtrain.cli.environment import prepare_process
from meshtrain.cli.flags import parse_flags
from meshtrain.cli.settings.config import load_config
from meshtrain.data.text.documents import Pair
from meshtrain.training.inference.prediction import Predictor
from meshtrain.training.model.weights import trained_variables
from meshtrain.training.run.run import Run

MODEL, PROMPT, NEW_TOKENS, ROUNDS = (
    "openai-community/gpt2",
    "Once upon a time, in a land far away",
    64,
    3,
)


def main() -> None:
    prepare_process(cpu_devices=1)
    settings = [
        f"--gin.PRETRAINED={MODEL}",
        f"--gin.MAX_DECODE_LENGTH={NEW_TOKENS}",
        "--model_dir=runs/none",
    ]
    experiment, _, _ = load_config(
        parse_flags(["--gin_file=configs/lm.gin", *settings, *sys.argv[1:]])
    )
    run = Run(experiment, training=False)
    _, variables = trained_variables(run.loaded)
    prompt = experiment.data.objective.prompt(Pair(PROMPT), run.corpus.encoder.tokenizer)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()

    for rows in (1, 8):
        ours, ids = (
            Predictor(run.loaded, [prompt] * rows),
            torch.tensor([prompt["inputs"]] * rows),
        )
        rates: dict[str, list[float]] = {"meshtrain": [], "transformers": []}
        for _ in range(1 + ROUNDS):
            start = time.perf_counter()
            texts = list(ours(variables))
            middle = time.perf_counter()
            theirs = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, pad_token_id=0
            )
            rates["transformers"].append(rows * NEW_TOKENS / (time.perf_counter() - middle))
            rates["meshtrain"].append(rows * NEW_TOKENS / (middle - start))
            new = theirs[0, ids.shape[1] :].tolist()
            if len(new) != NEW_TOKENS or texts[0] != run.corpus.encoder.tokenizer.decode(new):
                sys.exit("the two did not write the same text")
        ours_rate, their_rate = (statistics.median(turns[1:]) for turns in rates.values())
        print(
            f"batch {rows}: meshtrain {ours_rate:.1f} tokens/s, transformers {their_rate:.1f}, "
            f"ratio {ours_rate / their_rate:.2f}"
        )


if __name__ == "__main__":
    main()
