"""The task of `task_run`."""

import pathlib

import seqio

from meshtrain_tasks import example_task


def lines():
    return [{"text": line} for line in pathlib.Path("text.txt").read_text().splitlines()]


task = example_task("stored_lines", {"train": lines, "validation": lines})
seqio.TaskRegistry.add_provider("stored_lines", task)
