"""The `--input_file` and the `--output_file` of prediction and scoring."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from etils import epath

from meshtrain.data.files.formats import GIVEN, Example
from meshtrain.data.files.records import Records
from meshtrain.data.rows import packing
from meshtrain.language import UserError
from meshtrain.language.errors import located
from meshtrain.language.features import Features
from meshtrain.paths.names import find_files
from meshtrain.training import hosts
from meshtrain.training.run.run import Run
from meshtrain.training.storage.journal import json_line
from meshtrain.training.storage.run_folder import CONFIG_FILE, LOG_FILE, METRICS_FILE


def check_replaces_nothing(run: Run, input_file: str, output_file: str | None) -> None:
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
            names = patterns if isinstance(patterns, str) else list(patterns or ())
            needed[setting] = find_files(names, setting)
    for owner, paths in needed.items():
        if any(_is_same_file(path, epath.Path(output_file)) for path in paths):
            raise UserError(
                f"--output_file {output_file} would replace a file of {owner}; choose another name"
            )


def _is_same_file(first: epath.Path, second: epath.Path) -> bool:
    are_local = os.path.exists(first) and os.path.exists(second)
    return os.path.samefile(first, second) if are_local else first == second


def read(run: Run, pattern: str, with_targets: bool) -> tuple[Records, Records]:
    """Each row as the output repeats it, and as an example. One that would be cut is refused."""
    rows, examples = Records(), Records()
    with run.corpus.reading("--input_file"):
        for path in find_files(pattern, "--input_file", tell=True):
            for where, shown, example in run.experiment.data.files.prompts(path, with_targets):
                examples.append(example_for(run, example, with_targets, where))
                rows.append(shown)
    return rows, examples


def example_for(run: Run, row: Example, with_targets: bool, where: str) -> Example:
    """A user's row as the model reads it, to predict from or, `with_targets`, to score."""
    objective, example = run.experiment.data.objective, row  # A model of arrays has no objective.
    if objective and "messages" in row:  # The chat template names the place of what it finds.
        example = objective.from_row(row | {"place": where}, run.corpus.vocabulary, with_targets)
    with located(where):
        if objective and "messages" not in row:
            example = objective.from_row(row, run.corpus.vocabulary, with_targets)
        check_fits(example, run.features if with_targets else run.model.prompt_features())
        if GIVEN in example and all(example[GIVEN][1:]):
            raise UserError("the conversation has no reply to score")
    return example


def check_fits(example: Example, features: Features) -> None:
    for name, feature in packing.token_features(features).items():
        if (count := packing.token_count(example, name, feature)) > feature.length.size:
            raise UserError(
                f"this is {count} tokens long, and there is room for {feature.length.size}. "
                "Shorten it, or raise TASK_FEATURE_LENGTHS. Learned positions must also cover "
                "the MAX_DECODE_LENGTH tokens that follow a prompt."
            )


def write(path: str | None, rows: Sequence[Example], name: str, results: Iterable[Any]) -> None:
    """Writes each row with its result under `name`, as JSONL, to the path or standard output.

    A column of the input's that has that name is kept as `input_<name>`.
    """
    with _output(path) as output:
        for row, result in zip(rows, results, strict=True):
            kept = {f"input_{key}" if key == name else key: value for key, value in row.items()}
            print(json_line(kept | {name: result}), file=output, flush=True)


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[IO[str]]:
    if path is None or not hosts.is_first():  # The other hosts' standard output goes nowhere.
        yield sys.stdout
        return
    try:
        epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
        with epath.Path(path).open("w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot write --output_file {path}: {error.strerror or error}") from error
