"""Measures the store of tokens: its preparation, its reading, its rows, and a start on it.

Usage: python benchmarks/corpus.py prepare|read|fill|start TEXTS.jsonl TOKENIZER

    prepare   The whole command, beside the tokenizer alone on batches that are in memory.
    read      One host's batches from the store, with nothing else running.
    fill      Rows of texts of 30 and of 300 tokens: as running text, as pairs, and from a task.
    start     A run's time to its first step and its peak memory, on the corpus and on ten copies.

TEXTS.jsonl has a `text` in each line. TOKENIZER is anything that `VOCABULARY` takes.
"""

import io
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
from etils import epath
from settings import experiment_of

from meshtrain.cli.environment import prepare_process
from meshtrain.data.text.tokenizer_files import load_vocabulary
from meshtrain.training.run.setup import Setup

ROUNDS = 3
TINY_MODEL = ["NUM_LAYERS=1", "D_MODEL=16", "D_FF=16", "BATCH_SIZE=8"]


def command(*words: str) -> tuple[float, int]:
    """Runs meshtrain with these flags and settings. Returns its seconds and its peak memory."""
    flags = [word if word.startswith("--") else f"--gin.{word}" for word in words]
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "meshtrain", "--gin_file=configs/lm.gin", "-v=-1", *flags]
    _, status, usage = os.wait4(subprocess.Popen(arguments).pid, 0)
    assert status == 0
    return time.perf_counter() - start, 1024 * usage.ru_maxrss


def prepared(files: object, tokenizer: str, folder: str) -> float:
    settings = f"TRAIN_FILE={files}", f"VOCABULARY={tokenizer}"
    return command("--mode=prepare", f"--output_dir={folder}", *settings)[0]


def corpus_of(settings: str, length: int) -> Any:
    line = f"configs/lm.gin TASK_FEATURE_LENGTHS={{'targets':{length}}} MIXTURE_OR_TASK_NAME=None"
    return Setup(experiment_of(f"{line} {settings}"), "cpu", starts_over=True).corpus


def read_texts(path: str) -> list[str]:
    with open(path) as file:
        return [json.loads(line)["text"] for line in file]


def prepare(path: str, tokenizer: str) -> None:
    texts, vocabulary = read_texts(path), load_vocabulary(epath.Path(tokenizer))
    start = time.perf_counter()
    batches = (texts[first : first + 1000] for first in range(0, len(texts), 1000))
    tokens = sum(len(ids) for batch in batches for ids in vocabulary.encode(batch))
    alone = time.perf_counter() - start
    ours = prepared(path, tokenizer, "tokens")
    print(f"{os.path.getsize(path) / 1e6:.0f} MB, {len(texts):,} texts, {tokens:,} tokens")
    print(f"the tokenizer alone {tokens / alone:12,.0f} tokens/s")
    print(f"--mode=prepare      {tokens / ours:12,.0f} tokens/s, {alone / ours:.0%} of that")


def read(path: str, tokenizer: str) -> None:
    prepared(path, tokenizer, "tokens")
    for length in 2048, 8192:
        stream, tokens = corpus_of("TRAIN_FILE=tokens", length).stream(64, shards=8), 0
        start = time.perf_counter()
        while (seconds := time.perf_counter() - start) < 5:
            tokens += sum(np.count_nonzero(x["targets_segments"]) for x in stream.read().values())
        print(f"rows of {length:>6,}: {tokens / seconds:14,.0f} tokens/s")


def fill(path: str, tokenizer: str) -> None:
    import seqio

    from meshtrain.data.seqio.tasks import example_task

    vocabulary, rng = load_vocabulary(epath.Path(tokenizer)), np.random.default_rng(0)
    ids = np.concatenate(vocabulary.encode(read_texts(path)[:1000]))[:4_000_000]
    for mean in 30, 300:
        ends = np.cumsum(rng.integers(mean // 2, mean * 3 // 2, len(ids) // mean - 100))
        texts = [vocabulary.decode(piece) for piece in np.split(ids, ends)[:-1]]
        tables = {
            "texts": [{"text": x} for x in texts],
            "pairs": [{"inputs": x[:40], "targets": x[40:]} for x in texts],
        }
        sources = {name: f"TRAIN_FILE={name}{mean}.jsonl" for name in tables}
        for name, rows in tables.items():
            pathlib.Path(f"{name}{mean}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        task = example_task(f"task{mean}", {"train": tables["texts"].copy})
        seqio.TaskRegistry.add_provider(task.name, task)
        sources["task"] = f"MIXTURE_OR_TASK_NAME={task.name}"
        for name, source in sources.items():
            for length in 8192, 32768:
                stream = corpus_of(f"{source} VOCABULARY={tokenizer}", length).stream(64, shards=1)
                share = (stream.read()[0]["targets_segments"] > 0).mean()
                print(f"{name:<6} of {mean:>3} tokens, rows of {length:>6,}: {share:.1%} full")


def start(path: str, tokenizer: str) -> None:
    """The larger store lists the parts of the smaller ten times, each copy in files of its own."""
    prepared(path, tokenizer, "x1")
    shutil.copytree("x1", "x10")
    manifest = json.loads(pathlib.Path("x1/meshtrain-store.json").read_text())
    parts = list(manifest["parts"])
    for copy in range(1, 10):
        for file in pathlib.Path("x1/parts").iterdir():
            shutil.copy(file, f"x10/parts/{copy}-{file.name}")
        manifest["parts"] += [part | {"name": f"{copy}-{part['name']}"} for part in parts]
    pathlib.Path("x10/meshtrain-store.json").write_text(json.dumps(manifest))

    def first_step(store: str) -> tuple[float, int]:
        settings = f"TRAIN_FILE={store}", "TRAIN_STEPS=1", *TINY_MODEL
        return command(f"--model_dir=run_{store}", "--start_over", *settings)

    first_step("x1")  # Fills the compilation cache.
    rounds = [{store: first_step(store) for store in ("x1", "x10")} for _ in range(ROUNDS)]
    for store in "x1", "x10":
        seconds, peak = map(statistics.median, zip(*(x[store] for x in rounds), strict=True))
        print(f"{store:<3} one step: {seconds:.1f} s, {peak / 1e6:.0f} MB")
        for step in 1, 1_000_000:
            began = time.perf_counter()
            stream = corpus_of(f"TRAIN_FILE={store}", 2048).stream(64, shards=8)
            record = json.dumps({"weights": [1]})
            np.savez(position := io.BytesIO(), rows=64 * step, sequence=record)
            stream.restore(dict.fromkeys(range(8), position.getvalue()))
            stream.read()
            seconds, saved = time.perf_counter() - began, sum(map(len, stream.state().values()))
            print(f"    the data alone, at step {step:>9,}: {seconds:.2f} s; {saved:,} bytes saved")


def main() -> None:
    name, path, tokenizer = sys.argv[1], *map(os.path.abspath, sys.argv[2:])
    prepare_process(cpu_devices=1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["MESHTRAIN_STORES"] = f"{folder}/stores"
        {"prepare": prepare, "read": read, "fill": fill, "start": start}[name](path, tokenizer)


if __name__ == "__main__":
    main()
