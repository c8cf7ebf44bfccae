"""A new file format is one class."""

import gin

from meshtrain.data.files.formats import FileFormat
from meshtrain.data.text.documents import Text
from tests.helpers import make_run, sentences, write_lines


@gin.register
class BarSeparated(FileFormat):
    def examples(self, path, takes_text, takes_pairs):
        return map(Text, path.read_text().strip().split("|"))

    def prompts(self, path, with_targets):
        return iter(())


def test_its_documents_give_the_batches_that_lines_do(tmp_path):
    def first_batch(name, lines, **settings):
        settings |= {"TRAIN_FILE": write_lines(tmp_path / name, lines), "VOCAB_SIZE": 160}
        run = make_run("configs/lm.gin", MIXTURE_OR_TASK_NAME=None, **settings)
        return run.corpus.stream(2, shards=1).read()[0]["targets"].tolist()

    ours = first_batch("a.bars", ["|".join(sentences(50))], **{"Data.files": "@BarSeparated()"})
    assert ours == first_batch("a.txt", sentences(50))
