import pytest
import transformers

from tests.helpers import write_lines
from tests.pretrained.comparison import load, our_logits, relative_error, their_greedy, their_logits

pytestmark = pytest.mark.pretrained

TEXT = "The quick brown fox, which had not eaten since Tuesday, jumped over 12 lazy dogs."
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "Once upon a time",
    "Q: Why is the sky blue?",
]


@pytest.mark.parametrize(
    ("config", "name", "layout"),
    [
        ("bert", "google-bert/bert-base-uncased", None),
        ("t5", "google-t5/t5-small", None),
        ("t5", "google/flan-t5-small", None),
        ("lm", "openai-community/gpt2", None),
        (
            "lm",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "batch:batch,d_ff:model,vocab:model",
        ),  # 9 heads.
    ],
)
def test_agrees_with_transformers(cli, config, name, layout):
    model, tokenizer = load(config, name), transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT)["input_ids"]
    expected, gin_file = their_logits(model, ids), f"--gin_file=configs/{config}.gin"
    cli(gin_file, "--mode=export", "--export_dir=out", PRETRAINED=name)
    errors = [
        relative_error(logits, expected)
        for logits in (
            our_logits(config, name, ids),
            our_logits(config, name, ids, devices=4, MESH_SHAPE="batch:2,model:2", LAYOUT=layout),
            their_logits(load(config, "out"), ids),
        )
    ]
    assert transformers.AutoTokenizer.from_pretrained("out")(TEXT)["input_ids"] == ids

    prompts = ["The capital of France is [MASK]."] if config == "bert" else PROMPTS
    file = write_lines("prompts.txt", prompts)
    rows = cli(
        gin_file, "--mode=predict", f"--input_file={file}", PRETRAINED=name, MODEL_DIR="none"
    ).rows
    if config == "bert":
        (best, *_) = transformers.pipeline("fill-mask", model, tokenizer=tokenizer)(prompts[0])
        texts = [prompts[0].replace("[MASK]", best["token_str"])]
    else:
        texts = [their_greedy(config, model, tokenizer, prompt, 32) for prompt in prompts]
    assert [row["prediction"] for row in rows] == texts
    print(f"{name}: one device, 2 by 2, export: {errors}")
    assert max(errors) < 1e-4
