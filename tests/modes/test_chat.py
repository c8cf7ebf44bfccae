import io
import json

from tests.helpers import write_lines
from tests.pretrained.random_models import save_model

FLAGS = "--gin_file=configs/lm.gin", "--gin.PRETRAINED=saved", "--gin.MAX_DECODE_LENGTH=5"


def test_each_reply_is_the_prediction_for_the_conversation_so_far(cli, monkeypatch):
    *_, tokenizer = save_model("saved", "llama")
    assert "no chat template" in cli(*FLAGS, "--mode=chat", status=2).err
    tokenizer.chat_template = "{% for x in messages %}{{ x.content }} </s> {% endfor %}"
    tokenizer.save_pretrained("saved")
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n\nold dog\n/system big\nred bird\n"))
    replies = cli(*FLAGS, "--mode=chat").out.splitlines()

    roles = [["user"], ["user", "assistant", "user"], ["system", "user"]]
    texts = [["the cat"], ["the cat", replies[0], "old dog"], ["big", "red bird"]]
    rows = [
        {"messages": [{"role": x, "content": y} for x, y in zip(*pair, strict=True)]}
        for pair in zip(roles, texts, strict=True)
    ]
    file = write_lines("a.jsonl", map(json.dumps, rows))
    predictions = cli(*FLAGS, "--mode=predict", f"--input_file={file}").rows
    assert all(replies)
    assert replies == [row["prediction"] for row in predictions]
