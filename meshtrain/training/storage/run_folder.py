"""Where everything lies in a run's folder, and the files that are written whole."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping

from etils import epath

from meshtrain.data.text.tokenizer_files import vocabulary_files_in
from meshtrain.language.errors import UserError
from meshtrain.paths import write_bytes
from meshtrain.paths.buckets import PACKAGES, is_bucket_error, is_in_bucket
from meshtrain.training.storage.checkpoints import FROZEN_FOLDER, Checkpoints, names_in

CONFIG_FILE, MODEL_INFO_FILE = "config.gin", "model-info.txt"
METRICS_FILE, LOG_FILE = "metrics.jsonl", "log.txt"
COMMITS_FILE = "hub-commits.json"
SAVED_HEADER = "# The whole configuration of a meshtrain run."

# fsspec deletes by pattern, and Orbax parses a bucket's path as a URL.
_NOT_FOR_BUCKETS = re.compile(r"[\[\]*?#]")


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: epath.Path

    def __post_init__(self) -> None:
        if is_in_bucket(self.path) and str(self.path).partition(":")[0] not in PACKAGES:
            raise UserError(
                f"{self.path}: a run's checkpoints can go to a folder, or to gs:// or s3://. "
                "Mount any other kind of bucket as a folder."
            )

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    @property
    def diverged(self) -> epath.Path:
        """Holds the last state of a run whose loss stopped being finite. No resume reads it."""
        return self.path / "diverged"

    @property
    def frozen(self) -> epath.Path:
        """Holds the frozen weights, once for all the checkpoints."""
        return self.path / FROZEN_FOLDER

    @property
    def vocabulary(self) -> epath.Path:
        return self.path / "vocabulary"

    @property
    def tensorboard(self) -> epath.Path:
        return self.path / "tensorboard"

    def write(self, name: str, text: str) -> None:
        """Replaces a file so that a kill leaves the old one or the new."""
        with self.writing():
            write_bytes(self.path / name, text.encode())

    def read_vocabulary(self) -> dict[str, bytes]:
        names = vocabulary_files_in(self.vocabulary)
        return {name: (self.vocabulary / name).read_bytes() for name in names}

    def write_vocabulary(self, files: Mapping[str, bytes]) -> None:
        """Makes the folder hold just these. A file that is there already is not touched."""
        present = self.read_vocabulary()
        for name in present.keys() - files.keys():
            (self.vocabulary / name).unlink()
        for name, content in files.items() - present.items():
            (self.vocabulary / name).parent.mkdir(parents=True, exist_ok=True)
            (self.vocabulary / name).write_bytes(content)

    def read_config(self) -> str:
        config = self.path / CONFIG_FILE
        return config.read_bytes().decode(errors="replace") if config.exists() else ""

    def saved_text(self, macro: str) -> str | None:
        """The value of one of the config's macros, if it is a string."""
        found = re.search(rf"""^{macro} = (["'].*)$""", self.read_config(), re.MULTILINE)
        return ast.literal_eval(found[1]) if found else None

    def read_commits(self) -> dict[str, str]:
        """The commit of each hub model that the run began with, by the model's name."""
        path = self.path / COMMITS_FILE
        return json.loads(path.read_bytes()) if path.exists() else {}

    def check_is_ours(self) -> None:
        config, header = self.path / CONFIG_FILE, SAVED_HEADER.encode()
        # One of ours may have been cut short, even within its header.
        if config.exists() and not header.startswith(config.read_bytes()[: len(header)]):
            raise UserError(
                f"{config} was not written by meshtrain, and a run would replace it. "
                "Choose another folder with --model_dir."
            )

    def remove_run(self) -> None:
        """Removes what training wrote and would not replace, and nothing else."""
        Checkpoints(self.checkpoints).remove_all()
        Checkpoints(self.diverged).remove_all()
        Checkpoints(self.frozen).remove_all()
        for name in names_in(self.tensorboard):
            if name.startswith("events.out.tfevents."):
                (self.tensorboard / name).unlink()
        for name in METRICS_FILE, COMMITS_FILE:
            (self.path / name).unlink(missing_ok=True)
        (self.path / LOG_FILE).write_text("")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes the folder, and explains a failure to write to it."""
        if is_in_bucket(self.path) and (found := _NOT_FOR_BUCKETS.search(str(self.path))):
            raise UserError(
                f"the run folder {self.path} has {found[0]} in its name, which the libraries for "
                "buckets do not take as it is. Choose a --model_dir with none of [ ] * ? #"
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            if is_bucket_error(error):
                raise
            raise UserError(
                f"cannot write to the run folder {self.path}: {error.strerror or error}. "
                "Choose another with --model_dir."
            ) from error
