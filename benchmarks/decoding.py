"""Times greedy replies to chat prompts on this CPU, in meshtrain and in its peers, in turns.

Usage: python benchmarks/decoding.py PROMPTS.jsonl [--batch_size=8] [--llama_cpp=PORT]

Each row has `messages`. A useful token is one of a reply, up to and with the token that ends it.
PORT is that of a `llama-server` on this machine, with the same model and as many slots.
"""

import argparse
import concurrent.futures
import json
import pathlib
import time
from collections.abc import Callable

import jax.numpy as jnp
import requests
import torch
import transformers

import meshtrain as mt
from meshtrain.models import Decoding
from meshtrain.training.generation.engine import Engine
from meshtrain.training.generation.samples import Request

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128

Ids = list[list[int]]


def ours(batch_size: int) -> Callable[[Ids], Ids]:
    model = mt.load(MODEL)
    engine = Engine(model._model, Decoding(), batch_size)

    def write(prompts: Ids) -> Ids:
        asked = [Request({"targets": ids}, NEW_TOKENS) for ids in prompts]
        return [sample.tokens for (sample,) in engine.generate(model.variables, asked)]

    return write


def in_batches(model, tokenizer, batch_size: int) -> Callable[[Ids], Ids]:
    def write(prompts: Ids) -> Ids:
        replies, end = [], tokenizer.eos_token_id
        for start in range(0, len(prompts), batch_size):
            rows = {"input_ids": prompts[start : start + batch_size]}
            batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
            written = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
            for row in written[:, batch["input_ids"].shape[1] :].tolist():
                replies.append(row[: row.index(end) + 1] if end in row else row)
        return replies

    return write


def continuously(model, tokenizer, batch_size: int) -> Callable[[Ids], Ids]:
    generation = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=tokenizer.eos_token_id
    )
    batching = transformers.ContinuousBatchingConfig(
        max_requests_per_batch=batch_size, num_blocks=64, max_batch_tokens=512
    )

    def write(prompts: Ids) -> Ids:
        results = model.generate_batch(prompts, generation, batching, progress_bar=False)
        by_prompt = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
        return [by_prompt[tuple(ids)] for ids in prompts]

    return write


def llama_cpp(port: int, batch_size: int) -> Callable[[Ids], Ids]:
    options = {"n_predict": NEW_TOKENS, "temperature": 0, "return_tokens": True}

    def one(ids: list[int]) -> list[int]:
        body = {"prompt": ids, "cache_prompt": False, **options}
        return requests.post(f"http://127.0.0.1:{port}/completion", json=body).json()["tokens"]

    return lambda prompts: list(concurrent.futures.ThreadPoolExecutor(batch_size).map(one, prompts))


def matrix_rate() -> float:
    """The operations a second of a large float32 product."""
    x, times = jnp.ones((2048, 2048)), []
    for _ in range(5):
        start = time.perf_counter()
        (x @ x).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prompts", type=pathlib.Path)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--llama_cpp", type=int)
    flags = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    chats = [json.loads(line)["messages"] for line in flags.prompts.read_text().splitlines()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    writers = {
        "transformers": in_batches(model, tokenizer, flags.batch_size),
        "meshtrain": ours(flags.batch_size),
        "transformers' continuous batching": continuously(model, tokenizer, flags.batch_size),
    }
    if flags.llama_cpp:
        writers["llama.cpp"] = llama_cpp(flags.llama_cpp, flags.batch_size)
    writers["meshtrain"](prompts)  # Compiles.

    read, peak, first = sum(map(len, prompts)), matrix_rate(), None
    print(f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens")
    for name, write in writers.items():
        start = time.perf_counter()
        replies = write(prompts)
        seconds, useful = time.perf_counter() - start, sum(map(len, replies))
        first = first or (useful / seconds, replies)
        same = sum(x == y for x, y in zip(replies, first[1], strict=True))
        share = 2 * model.num_parameters() * (read + useful) / seconds / peak
        print(
            f"{name}: {useful / seconds:.1f} useful tokens/s, {useful / seconds / first[0]:.2f} "
            f"times transformers', {same} replies the same, {share:.0%} of the matrix rate",
            flush=True,
        )


if __name__ == "__main__":
    main()
