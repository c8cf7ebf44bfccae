"""The table of what `--mode` may be. Each mode is a file here, with a function `main(job)`."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Mode:
    """What the command must know of a mode before it runs it.

    Args:
        module: Its file.
        required_flags, optional_flags: Flags for this mode, which a mode without them refuses.
        settings: Likewise, fields of `Experiment`.
        takes_several_hosts: Whether it works under `--multihost`.
        reads_the_run: False if it needs no weights, and so ignores a run that the folder holds.
        needs_the_accelerator: False if a CPU does its work well enough, on any machine.
        uses_rows: False if the length of a training row is nothing to it.
    """

    module: str
    required_flags: tuple[str, ...] = ()
    optional_flags: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    takes_several_hosts: bool = True
    reads_the_run: bool = True
    needs_the_accelerator: bool = True
    uses_rows: bool = True

    @property
    def flags(self) -> tuple[str, ...]:
        return self.required_flags + self.optional_flags

    def load(self) -> Callable[[Any], None]:
        """Its `main`. It is imported only now, so that `--help` need not wait for Orbax."""
        return importlib.import_module(f"{__name__}.{self.module}").main


MODES = {
    "train": Mode(
        "train",
        optional_flags=("start_over", "branch_from"),
        settings=("debug_nans", "profile_steps"),
    ),
    "eval": Mode("evaluate", settings=("checkpoint_step",)),
    "predict": Mode("predict", ("input_file",), ("output_file",), settings=("checkpoint_step",)),
    "score": Mode("score", ("input_file",), ("output_file",), settings=("checkpoint_step",)),
    "chat": Mode("chat", settings=("checkpoint_step",), takes_several_hosts=False, uses_rows=False),
    "inspect_data": Mode(
        "inspect_data", takes_several_hosts=False, reads_the_run=False, needs_the_accelerator=False
    ),
    "prepare": Mode("prepare", ("output_dir",), reads_the_run=False, needs_the_accelerator=False),
    "check": Mode("check", reads_the_run=False, needs_the_accelerator=False),
    "plan": Mode(
        "plan",
        settings=("hardware", "price_per_chip_hour", "deadline_hours"),
        takes_several_hosts=False,
        reads_the_run=False,
    ),
    "tune": Mode("tune", reads_the_run=False),
    "place": Mode("place", takes_several_hosts=False),
    "export": Mode(
        "export", optional_flags=("export_dir",), settings=("checkpoint_step",), uses_rows=False
    ),
}
