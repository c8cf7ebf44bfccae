import json
import pathlib

import orbax.checkpoint as ocp
import pytest
import sacrebleu

from tests.helpers import TINY, WORDS, losses, metrics, sentences, write_lines

SMALL = TINY | {
    "NUM_LAYERS": 1,
    "D_MODEL": 32,
    "VOCAB_SIZE": 160,
    "LEARNING_RATE": 0.02,
    "WARMUP_STEPS": 5,
}

TASK = """
import seqio
from meshtrain.data.seqio.tasks import example_task

def shout(text, example, is_target):
    return (text.strip().upper(), example["inputs"])

def matches(targets, predictions):
    assert all(text.isupper() for text, _ in targets)
    return {"matches": sum(a == b for a, b in zip(targets, predictions))}

def least_score(targets, scores):
    return {"least_score": seqio.metrics.Scalar(min(scores))}

pairs = [{"inputs": word, "targets": f"the old {word} sat"} for word in ("cat", "dog", "bird")]
task = example_task(
    "shouted", {"validation": pairs.copy}, postprocess_fn=shout, metric_fns=[matches, least_score]
)
seqio.TaskRegistry.add_provider("shouted", task)
"""


@pytest.mark.parametrize("config", ["t5", "lm"])
@pytest.mark.slow
def test_a_table_is_learned_and_evaluated_by_its_metrics(cli, config):
    pairs = {word: f"the old {word} sat" for word in WORDS}
    train = write_lines("train.csv", ["q,a", *(f"{q},{a}" for q, a in pairs.items())])
    pairs["mat"] = "the old mat ran"
    held = write_lines("held.jsonl", [json.dumps({"q": q, "a": a}) for q, a in pairs.items()])
    lengths = {"inputs": 8, "targets": 24}
    files = {"TRAIN_FILE": train, "EVAL_FILE": held, "INPUTS_COLUMN": "q", "TARGETS_COLUMN": "a"}
    cli(
        f"--gin_file=configs/{config}.gin",
        "--model_dir=run",
        **SMALL,
        **files,
        TRAIN_STEPS=150,
        TASK_FEATURE_LENGTHS=lengths,
    )
    (row,) = metrics("run", "eval")
    learned = [f"the old {word} sat" for word in WORDS]
    assert row["accuracy"] == pytest.approx(15 / 16)
    assert row["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(learned, [list(pairs.values())]).score
    )
    scores = {
        r["inputs"]: r["score"]
        for r in cli("--model_dir=run", "--mode=score", f"--input_file={held}").rows
    }
    assert min(scores, key=scores.get) == "mat"

    if config == "t5":
        pathlib.Path("shouting.py").write_text(TASK)
        task = {"MIXTURE_OR_TASK_NAME": "shouted", "TRAIN_FILE": None, "EVAL_FILE": None}
        (row,) = cli("--model_dir=run", "--mode=eval", "--module_import=shouting", **task).rows
        assert row["matches"] == 3
        assert row["least_score"] == pytest.approx(
            min(scores[w] for w in ("cat", "dog", "bird")), abs=1e-4
        )


@pytest.mark.slow
def test_a_run_starts_from_another_runs_weights_and_vocabulary(cli):
    text = write_lines("a.txt", sentences(50))
    table = write_lines("a.tsv", ["inputs\ttargets", "cat\t0", "dog\t1"])
    cli("--gin_file=configs/bert.gin", "--model_dir=first", **SMALL, TRAIN_FILE=text, TRAIN_STEPS=2)
    second = "--gin_file=configs/bert_classifier.gin", "--model_dir=second"
    settings = SMALL | {"TRAIN_FILE": table, "TRAIN_STEPS": 1, "INITIAL_CHECKPOINT_PATH": "first"}
    for change, message in (
        ({"INITIAL_CHECKPOINT_PATH": "frist"}, "there is no checkpoint in"),
        ({"D_FF": 64}, "up/kernel: it is saved as [layers=1, d_model=32, d_ff=32]"),
        ({"NEW_VARIABLES": []}, "pooler/kernel: it is saved as absent"),
    ):
        assert message in cli(*second, status=2, **settings | change).err
    assert "are not used: masked_lm/" in cli(*second, **settings | {"LEARNING_RATE": 0}).err
    assert len(losses("second")) == 1
    first, second = (
        ocp.StandardCheckpointer().restore(pathlib.Path(path, "variables").absolute())["embedding"]
        for path in ("first/checkpoints/2", "second/checkpoints/1")
    )
    assert (first == second).all()
    first, second = (
        pathlib.Path(run, "vocabulary/sentencepiece.model") for run in ("first", "second")
    )
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("config", ["t5", "moe"])
@pytest.mark.optimized
def test_each_config_learns_the_default_text(cli, config):
    cli(f"--gin_file=configs/{config}.gin", TRAIN_STEPS=150, EVAL_PERIOD=10_000)
    assert losses(f"runs/{config}", "eval")[-1] < 5.2  # The unigram model's is 5.7.
