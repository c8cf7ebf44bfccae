"""The `--input_file` and the `--output_file` of prediction and scoring."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from etils import epath

from meshtrain.data.corpus import Corpus
from meshtrain.data.files.folders import find_files
from meshtrain.data.files.records import Records
from meshtrain.data.rows import packing
from meshtrain.data.settings import Data
from meshtrain.data.text.documents import GIVEN, Example, Record
from meshtrain.language import UserError
from meshtrain.language.errors import located
from meshtrain.language.features import Features, token_features
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training import hosts
from meshtrain.training.model.definition import Definition
from meshtrain.training.storage.journal import json_line
from meshtrain.training.storage.run_folder import CONFIG_FILE, LOG_FILE, METRICS_FILE, RunFolder


def check_replaces_nothing(
    folder: RunFolder, data: Data, input_file: str, output_file: str | None
) -> None:
    """Refuses an output file that is one of the inputs, of the data, or of the run's own files."""
    if output_file is None or not epath.Path(output_file).exists():
        return
    needed = {
        "--input_file": find_files(input_file, "--input_file"),
        "the run": [folder.path / name for name in (CONFIG_FILE, METRICS_FILE, LOG_FILE)],
    }
    for setting, patterns in {
        "TRAIN_FILE": data.train_patterns,
        "EVAL_FILE": data.eval_patterns,
    }.items():
        with contextlib.suppress(UserError):  # Prediction does not need them to be there.
            needed[setting] = find_files(patterns, setting)
    for owner, paths in needed.items():
        if any(_is_same_file(path, epath.Path(output_file)) for path in paths):
            raise UserError(
                f"--output_file {output_file} would replace a file of {owner}; choose another name"
            )


def _is_same_file(first: epath.Path, second: epath.Path) -> bool:
    are_local = os.path.exists(first) and os.path.exists(second)
    return os.path.samefile(first, second) if are_local else first == second


class InputRows(NamedTuple):
    """Each row of a user's file, in three forms."""

    shown: Records  # As the output repeats it.
    records: Records
    examples: Records


def read(corpus: Corpus, definition: Definition, pattern: str, with_targets: bool) -> InputRows:
    rows = InputRows(Records(), Records(), Records())
    with corpus.reading("--input_file"):
        for path in find_files(pattern, "--input_file", tell=True):
            for where, shown, record in corpus.data.files.prompts(path, with_targets):
                rows.examples.append(example_for(definition, record, with_targets, where))
                rows.records.append(record)
                rows.shown.append(shown)
    return rows


def example_for(definition: Definition, record: Record, with_targets: bool, where: str) -> Example:
    """A user's row as the model reads it. One that would be cut is refused."""
    model, example = definition.model, definition.encoder.for_inference(record, with_targets, where)
    features = model.features() if with_targets else model.prompt_features()
    if isinstance(model, GenerativeModel) and model.decoding.cut_context:
        example = with_context_cut(example, features)
    with located(where):
        check_fits(example, features)
        if GIVEN in example and all(example[GIVEN][1:]):
            raise UserError("the conversation has no reply to score")
    return example


def with_context_cut(example: Example, features: Features) -> Example:
    """The example, less what must go from the start of its `inputs`. One token of them stays."""
    name = "inputs" if "inputs" in features else "targets"
    feature = token_features(features)[name]
    excess = packing.token_count(example, name, feature) - feature.length.size
    if excess <= 0 or "inputs" not in example:
        return example
    return {**example, "inputs": example["inputs"][min(excess, len(example["inputs"]) - 1) :]}


def check_fits(example: Example, features: Features) -> None:
    for name, feature in token_features(features).items():
        if (count := packing.token_count(example, name, feature)) > feature.length.size:
            raise UserError(
                f"this is {count} tokens long, and there is room for {feature.length.size}. "
                "Shorten it, raise TASK_FEATURE_LENGTHS, or set CUT_CONTEXT = True. Learned "
                "positions must also cover the MAX_DECODE_LENGTH tokens that follow a prompt."
            )


def write(path: str | None, rows: Sequence[Example], results: Iterable[dict[str, Any]]) -> None:
    """Writes each row with its result's columns, as JSONL, to the path or standard output.

    A column of the input's that has the name of one of those is kept as `input_<name>`.
    """
    with _output(path) as output:
        for row, result in zip(rows, results, strict=True):
            kept = {_free_name(key, row, result): value for key, value in row.items()}
            print(json_line(kept | result), file=output, flush=True)


def _free_name(name: str, row: Example, result: dict[str, Any]) -> str:
    free = name
    while free in result or (free != name and free in row):
        free = f"input_{free}"
    return free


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
