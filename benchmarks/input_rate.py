"""Times the training stream alone, from the same text as lines and as a TFRecord of ids.

Usage: python benchmarks/input_rate.py TEXT_FILE
"""

import pathlib
import sys
import tempfile
import time

import numpy as np

from meshtrain.cli.environment import prepare_process
from meshtrain.cli.flags import parse_flags
from meshtrain.cli.settings.config import load_experiment
from meshtrain.training.run.run import Run

SECONDS, BATCH_SIZE, SHARDS, DOCUMENT_TOKENS = 10, 64, 8, 700


def run_on(path: object, *flags: str) -> Run:
    settings = [f"--gin.TRAIN_FILE={path}", "--gin.TASK_FEATURE_LENGTHS={'targets': 2048}", *flags]
    parsed = parse_flags(["--gin_file=configs/lm.gin", "--gin.VOCAB_SIZE=4096", *settings])
    return Run(load_experiment(parsed)[0], training=True)


def tokens_a_second(run: Run) -> float:
    stream, tokens = run.corpus.stream(BATCH_SIZE, SHARDS), 0
    stream.read()
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < SECONDS:
        tokens += sum(np.count_nonzero(x["targets_segments"]) for x in stream.read().values())
    return tokens / seconds


def main() -> None:
    prepare_process(cpu_devices=1)
    import tensorflow as tf

    text = run_on(sys.argv[1])
    print(f"lines of text: {tokens_a_second(text):12,.0f} tokens/s")
    (ids,) = text.corpus.vocabulary.encode([pathlib.Path(sys.argv[1]).read_text()])
    with tempfile.TemporaryDirectory() as folder:
        with tf.io.TFRecordWriter(f"{folder}/ids.tfrecord") as writer:
            for start in range(0, len(ids), DOCUMENT_TOKENS):
                feature = {"int64_list": {"value": ids[start : start + DOCUMENT_TOKENS]}}
                example = tf.train.Example(features={"feature": {"targets": feature}})
                writer.write(example.SerializeToString())
        print(f"TFRecord:      {tokens_a_second(run_on(f'{folder}/ids.tfrecord')):12,.0f} tokens/s")


if __name__ == "__main__":
    main()
