import pathlib

import gin
import pytest

from meshtrain import UserError
from meshtrain.cli.flags import parse_flags
from meshtrain.cli.settings.config import load_config
from meshtrain.training.step.optimizers import sgd
from tests.helpers import make_experiment, write_lines

CONFIG = "--gin_file=configs/bert.gin"


def load(*arguments):
    return load_config(parse_flags(arguments))[:2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gin.TRAIN_STEP=5"], "nothing reads TRAIN_STEP. Did you mean TRAIN_STEPS?"),
        (["--gin.TRAIN_STEPS=many"], "TRAIN_STEPS takes a whole number, not 'many'"),
        (["--gin.TRAIN_STEPS=2.5"], "TRAIN_STEPS takes a whole number, not 2.5"),
        (["--gin.WARMUP_STEPS=3e9"], "WARMUP_STEPS should be at most 2,147,483,647"),
        (["--gin.TRAIN_STEPS=3e9", "--gin.LEARNING_RATE_DECAY=cosine"], "at most 2,147,483,647"),
        (["--gin.TASK_FEATURE_LENGTHS={'targets':2147483648}"], "should be at most"),
        (["--gin.D_MODEL=1e9", "--gin.D_FF=2e9"], "more elements than any machine can hold"),
        (["--gin.POSITIONS=relative", "--gin.Transformer.relative_buckets=1"], "4 buckets"),
        (["--gin.LEARNING_RATE=1e999"], "LEARNING_RATE should be finite, not inf"),
        (["--gin.LEARNING_RATE=nan"], "LEARNING_RATE takes a number, not 'nan'"),
        (["--gin.CLIP_NORM=1e39"], "CLIP_NORM should be between 1.2e-38 and 3.4e+38"),
        (["--gin.adamw.epsilon=1e-50"], "epsilon should be between 1.2e-38 and 3.4e+38"),
        (["--gin.DROPOUT_RATE=1.5"], "DROPOUT_RATE should be less than 1"),
        (["--gin.POSITIONS=rope"], "'learned', 'rotary' or 'relative'"),
        (["--gin.TASK_FEATURE_LENGTHS={targets:8}"], "gin cannot read this"),
        (["--gin.TASK_FEATURE_LENGTHS={'target':8}"], "needs a length for 'targets'"),
        (["--gin.OPTIMIZER=@adamw("], "gin cannot read this"),
        (["--gin.OPTIMIZER=@adam()"], "Did you mean adamw?"),
        (["--gin.OPTIMIZER=@adamw"], "write @adamw() to call it"),
        (["--gin.OPTIMIZER=@Schedule()"], "takes a value of type Rule"),
        (["--gin.OPTIMIZER=[@sgd()]"], "takes a value of type Rule, not [@sgd()]"),
        (["--gin.METRICS=@accuracy"], "takes a list; write [@accuracy]"),
        (["--gin.adafactor.momentum=0.9"], "does not use adafactor"),
        (["--gin.adamw.weight_dcay=0.1"], "Did you mean weight_decay?"),
        (["--gin.encodr/Transformer.d_ff=8"], "nothing uses the scope encodr"),
        (["--gin.D_FF=8", "--gin.Transformer.d_ff=16"], "as Transformer.d_ff is bound directly"),
        (["--gin.D_FF=%D_MODLE"], "Did you mean D_MODEL?"),
        (["--gin.D_FF=%D_FF"], "defined by itself"),
        (["--gin_file=configs/brt.gin"], "Did you mean configs/bert.gin?"),
        (["--gin.TRAIN_FILE=missing.txt"], "missing.txt, but there is no such file"),
        (["--gin.TRAIN_FILE=a", "--gin.MIXTURE_OR_TASK_NAME=b"], "both name the training data"),
        (["--gin.MIXTURE_OR_TASK_NAME=python_referense"], "Did you mean python_reference?"),
        (["--module_import=absent_module"], "cannot import absent_module"),
        (["--gin.MESH_SHAPE=batch:4"], "needs 4 devices, but there are 8"),
        (
            ["--gin.MESH_SHAPE=model:8", "--gin.NUM_HEADS=12", "--gin.D_KV=8"],
            "Sizes of model that work: 2, 3, 4, 6, 12",
        ),
        (["--gin.LAYOUT=batch:batch,haeds:model"], "Did you mean heads?"),
        (["--gin.BATCH_SIZE=20"], "such as 16 or 24"),
        (["--gin.REMAT=ful"], "Did you mean full?"),
        (["--model_dir=a file/run"], "cannot write to the run folder"),
        (["--mode=eval"], "has no checkpoint"),
        (["--mode=predict"], "needs --input_file"),
        (["--input_file=x"], "does nothing in --mode=train"),
        (["--gin_files=x"], "Did you mean --gin_file?"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(cli, arguments, message):
    write_lines("a file", ["in the way"])
    assert message in cli(CONFIG, *arguments, devices=8, status=2).err
    assert not pathlib.Path("runs").exists()


def test_a_flag_is_read_as_the_type_that_its_setting_takes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines("a,b.txt", [])
    experiment, _ = load(
        CONFIG,
        "--gin.MODEL_DIR=2024",
        "--gin.LAYOUT=batch:x",
        '--gin.STORAGE_LAYOUT="d_model:x"',
        "--gin.LEARNING_RATE=1",
        "--gin.TRAIN_STEPS=1e5",
        "--gin.Data.pack=false",
        "--gin.INPUTS_PREFIX=it's #1: ",
        "--gin.TRAIN_FILE=a,b.txt",
    )
    assert experiment.model_dir == str(tmp_path / "2024")
    assert (experiment.parallelism.layout, experiment.parallelism.storage_layout) == (
        "batch:x",
        "d_model:x",
    )
    assert (experiment.update.optimizer.schedule.peak, experiment.data.pack) == (1.0, False)
    assert repr(experiment.train_steps) == "100000"
    assert experiment.data.files.inputs_prefix == "it's #1: "
    assert experiment.data.train_file == str(tmp_path / "a,b.txt")


@pytest.mark.parametrize(
    ("config", "setting"), [("toy", "NUM_LAYERS=1e9"), ("lm", "LENGTH_PENALTY=100")]
)
def test_a_number_that_would_hang_or_overflow_later_is_refused(config, setting):
    with pytest.raises(UserError, match="should be less than or equal to"):
        load(f"--gin_file=configs/{config}.gin", f"--gin.{setting}")


def test_numbers_that_are_not_ours_to_compute_with_may_be_large():
    @gin.register
    def rule_of_tokens(tokens: int):
        return sgd()

    flags = "--gin.OPTIMIZER=@rule_of_tokens()", f"--gin.rule_of_tokens.tokens={10**12}"
    flags += f"--gin.COMPILER_OPTIONS={ {'bytes': 2**33} }", f"--gin.DEVICE_MEMORY_BYTES={2**36}"
    experiment, text = load(CONFIG, "--mode=plan", *flags)
    assert experiment.parallelism.compiler_options == {"bytes": 2**33}
    assert experiment.device_memory_bytes == 2**36
    assert f"tokens = {10**12}" in text


def test_later_files_win_and_the_saved_text_gives_the_same_text(tmp_path):
    (tmp_path / "mine.gin").write_bytes(
        b"\xef\xbb\xbfinclude 'configs/bert.gin'\r\nD_FF = 8\r\nD_MODEL = 8"
    )
    write_lines(tmp_path / "later.gin", ["D_FF = 24"])
    flags = "--gin_file=mine.gin", "--gin_file=later.gin", "--gin_param=NUM_LAYERS = 5"
    experiment, text = load(*flags, f"--gin_search_paths=elsewhere,{tmp_path}")
    sizes = experiment.model.transformer
    assert (sizes.d_ff, sizes.d_model, sizes.num_layers) == (24, 8, 5)
    assert experiment.model_dir.endswith("runs/mine")
    assert load(f"--gin_file={write_lines(tmp_path / 'saved.gin', [text])}")[1] == text


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["include 'configs/bert.gin'", "", "D_FFF = 3"], "mine.gin:3: nothing reads D_FFF"),
        (["", "D_FF = = 3"], "mine.gin:2: gin cannot read this"),
        (["include 'mine.gin'"], "in a cycle: mine.gin -> mine.gin"),
        (["include 'base.gin'"], "MODEL must be set"),
        (["include 'models/bert/base.gin'"], "such as configs/bert.gin"),
    ],
)
def test_a_fault_in_a_file_is_placed(cli, lines, message):
    assert message in cli(f"--gin_file={write_lines('mine.gin', lines)}", status=2).err


def test_a_users_bare_list_may_hold_references():
    @gin.register
    def first_of(rules: list):
        return rules[0]

    flags = "--gin.OPTIMIZER=@first_of()", "--gin.first_of.rules=[@sgd()]"
    experiment, _ = load(CONFIG, *flags)
    assert type(experiment.update.optimizer.rule).__name__ == "Rule"


def test_a_count_that_means_never_may_be_huge(cli):
    never = dict.fromkeys(["EVAL_PERIOD", "CHECKPOINT_PERIOD", "KEEP_CHECKPOINTS"], 10**12)
    assert "Trained to step 1" in cli("--gin_file=configs/toy.gin", TRAIN_STEPS=1, **never).err
    assert make_experiment("configs/toy.gin", TRAIN_STEPS=10**12).train_steps == 10**12


def test_a_host_out_of_memory_gets_a_message(cli):
    error = cli("--gin_file=configs/toy.gin", status=2, MAX_EVAL_EXAMPLES=10**15).err
    assert "does not fit in the host's memory" in error


def test_reading_a_config_reads_none_of_its_corpus(tmp_path):
    (tmp_path / "a.jsonl").write_text("This is no JSON.")
    experiment, _ = load("--gin_file=configs/lm.gin", f"--gin.TRAIN_FILE={tmp_path}/a.jsonl")
    assert experiment.data.train_patterns == [str(tmp_path / "a.jsonl")]
