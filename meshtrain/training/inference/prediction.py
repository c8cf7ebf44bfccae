"""The `predict` and `score` modes."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from etils import epath

from meshtrain.data.files.formats import Example
from meshtrain.data.files.paths import find_files
from meshtrain.data.files.records import Records
from meshtrain.data.text import packing
from meshtrain.language import UserError
from meshtrain.language.errors import located
from meshtrain.language.features import Features
from meshtrain.training import hosts
from meshtrain.training.inference.batches import Inference
from meshtrain.training.run.run import Run
from meshtrain.training.run.weights import trained_variables
from meshtrain.training.step.train_step import Arrays
from meshtrain.training.storage.journal import json_line
from meshtrain.training.storage.run_folder import CONFIG_FILE, LOG_FILE, METRICS_FILE


class Predictor:
    """Predicts for one list of prompts, as often as asked, with one compilation."""

    def __init__(self, run: Run, prompts: Sequence[Example]) -> None:
        self._run, self._prompts = run, prompts
        features = run.model.prompt_features()
        self._inference = Inference(
            run, lambda batch, _: run.model.predict(batch), prompts, features
        )

    def __call__(self, variables: Arrays, texts: Iterable[str] | None = None) -> Iterator[Any]:
        """`texts` are the prompts as written, for a prediction that repeats them."""
        objective, rows = self._run.experiment.data.objective, self._inference.rows(variables)
        for text, prompt, row in zip(
            texts or itertools.repeat(""), self._prompts, rows, strict=False
        ):
            if objective:
                yield objective.render(text, prompt, row, self._run.corpus.vocabulary)
            else:
                yield row.tolist()


class Scorer:
    def __init__(self, run: Run, examples: Sequence[Example]) -> None:
        self._inference = Inference(
            run, lambda batch, _: run.model.score(batch), examples, run.features
        )

    def __call__(self, variables: Arrays) -> Iterator[float]:
        return map(float, self._inference.rows(variables))


def predict(run: Run, input_file: str, output_file: str | None) -> None:
    _check_replaces_nothing(run, input_file, output_file)
    _, variables = trained_variables(run)
    rows, prompts = _read(run, input_file, run.model.prompt_features(), with_targets=False)
    _write(
        output_file,
        rows,
        "prediction",
        Predictor(run, prompts)(variables, (row["inputs"] for row in rows)) if rows else (),
    )


def score(run: Run, input_file: str, output_file: str | None) -> None:
    _check_replaces_nothing(run, input_file, output_file)
    _, variables = trained_variables(run)
    rows, examples = _read(run, input_file, run.features, with_targets=True)
    _write(output_file, rows, "score", Scorer(run, examples)(variables) if rows else ())


def _check_replaces_nothing(run: Run, input_file: str, output_file: str | None) -> None:
    """Refuses an output file that is one of the inputs, of the data, or of the run's own files."""
    if output_file is None or not epath.Path(output_file).exists():
        return
    needed = {
        "--input_file": find_files(input_file, "--input_file"),
        "the run": [run.folder.path / name for name in (CONFIG_FILE, METRICS_FILE, LOG_FILE)],
    }
    data = run.experiment.data
    for setting, patterns in {"TRAIN_FILE": data.train_file, "EVAL_FILE": data.eval_file}.items():
        with contextlib.suppress(UserError):  # Prediction does not need them to be there.
            needed[setting] = find_files(patterns or (), setting)
    for owner, paths in needed.items():
        if any(_is_same_file(path, epath.Path(output_file)) for path in paths):
            raise UserError(
                f"--output_file {output_file} would replace a file of {owner}; choose another name"
            )


def _is_same_file(first: epath.Path, second: epath.Path) -> bool:
    are_local = os.path.exists(first) and os.path.exists(second)
    return os.path.samefile(first, second) if are_local else first == second


def _read(
    run: Run, pattern: str, features: Features, with_targets: bool
) -> tuple[Records, Records]:
    """What to show of the file's rows, and their examples. One that would be cut is refused."""
    data, rows, examples = run.experiment.data, Records(), Records()
    for path in find_files(pattern, "--input_file"):
        for where, shown, example in data.files.prompts(path, with_targets):
            with located(where):
                if data.objective and with_targets:
                    example = data.objective.to_score(
                        example["inputs"], example["targets"], run.corpus.vocabulary
                    )
                elif data.objective:
                    example = data.objective.prompt(example["inputs"], run.corpus.vocabulary)
                _check_fits(example, features)
            rows.append(shown)
            examples.append(example)
    return rows, examples


def _check_fits(example: Example, features: Features) -> None:
    for name, feature in packing.token_features(features).items():
        if (count := packing.token_count(example, name, feature)) > feature.length.size:
            raise UserError(
                f"this is {count} tokens long, and there is room for {feature.length.size}. "
                "Shorten it, or raise TASK_FEATURE_LENGTHS. Learned positions must also cover "
                "the MAX_DECODE_LENGTH tokens that follow a prompt."
            )


def _write(path: str | None, rows: Sequence[Example], name: str, results: Iterable[Any]) -> None:
    with _output(path) as output:
        for row, result in zip(rows, results, strict=True):
            print(json_line(row | {name: result}), file=output, flush=True)


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[IO[str]]:
    if path is None or not hosts.is_first():
        yield sys.stdout
        return
    try:
        epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
        with epath.Path(path).open("w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot write --output_file {path}: {error.strerror or error}") from error
