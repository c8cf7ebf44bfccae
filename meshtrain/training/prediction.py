"""The `predict` mode."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

from etils import epath

from meshtrain.data import packing
from meshtrain.data.objectives import Example
from meshtrain.data.paths import find_files
from meshtrain.language import UserError
from meshtrain.training.inference import Inference
from meshtrain.training.run import Run


def predict(run: Run, input_file: str, output_file: str | None) -> None:
    paths = find_files(input_file, "--input_file")
    data = run.experiment.data
    if (objective := data.objective) is None:
        raise UserError("predict reads text, so Data.objective must say how to tokenise it")
    _, variables = run.trained_variables()
    vocabulary = run.corpus.vocabulary
    texts, prompts = [], []
    for path in paths:
        for number, row in data.files.prompts(path, with_targets=False):
            texts.append(row["inputs"])
            prompts.append(objective.prompt(row["inputs"], vocabulary))
            _check_fits(run, prompts[-1], f"{path}:{number}")
    predictions: Iterable[Any] = ()
    if prompts:
        predictions = Inference(run, lambda batch, _: run.model.predict(batch), prompts).rows(
            variables
        )
    with _output(output_file) as output:
        for text, prompt, prediction in zip(texts, prompts, predictions, strict=True):
            row = {
                "inputs": text,
                "prediction": objective.render(text, prompt, prediction, vocabulary),
            }
            print(json.dumps(row, ensure_ascii=False), file=output, flush=True)


def _check_fits(run: Run, example: Example, where: str) -> None:
    for name, feature in packing.token_features(run.features).items():
        if (count := packing.token_count(example, name, feature)) > feature.length.size:
            raise UserError(
                f"{where}: this is {count} tokens long, but a row of {name} holds "
                f"{feature.length.size}. Shorten it, or raise TASK_FEATURE_LENGTHS."
            )


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[IO[str]]:
    if path is None:
        yield sys.stdout
        return
    try:
        epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
        with epath.Path(path).open("w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot write --output_file {path}: {error.strerror or error}") from error
