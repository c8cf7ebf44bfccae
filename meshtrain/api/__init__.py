"""meshtrain from Python: `train` and `load`.

The rest is imported only when one is called, so that `import meshtrain` need not wait for Orbax.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshtrain.api.trained_model import TrainedModel

Path = str | os.PathLike[str]


def train(
    gin_files: Path | Sequence[Path] = (),
    model_dir: Path | None = None,
    start_over: bool = False,
    branch_from: Path | None = None,
    **macros: Any,
) -> dict[str, Any]:
    """Trains as the command does, and returns the last evaluation's row of metrics.

        metrics = mt.train(["configs/lm.gin"], model_dir="runs/a", TRAIN_STEPS=100)

    The same call resumes a run. With several evaluation sets, each metric is named `task/metric`.
    With none, the row is the last training step's.

    Args:
        gin_files: With none, the settings are those that the run in `model_dir` saved.
        start_over: Whether to replace the run in the folder.
        branch_from: A checkpoint's folder, from which the run in `model_dir` starts.
        **macros: As `--gin.NAME=VALUE`. A text that starts with `@` or `%` is gin's own syntax.
    """
    from meshtrain.api.calls import as_the_command

    files = [gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files
    folder = model_dir and os.fspath(model_dir)
    with as_the_command():  # Some libraries set variables as they are imported.
        from meshtrain.api import training

        return training.train(
            [os.fspath(file) for file in files],
            folder or None,
            start_over,
            (branch_from and os.fspath(branch_from)) or None,
            macros,
        )


def load(name: Path, step: int | str | None = None, **macros: Any) -> "TrainedModel":
    """Puts a trained model on the devices at hand, whatever devices it was trained on.

        model = mt.load("runs/a", MAX_DECODE_LENGTH=64)
        model.predict(["To be, or"])

    Args:
        name: A run's folder, one of its checkpoints, or a Hugging Face name or folder.
        step: The checkpoint's step, or "best". By default it is the latest.
        **macros: As for `train`.
    """
    from meshtrain.api.calls import as_the_command

    with as_the_command():
        from meshtrain.api import loading

        return loading.load(os.fspath(name), step, macros)
