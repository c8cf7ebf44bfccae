"""The shell command that starts a run on the planned hardware."""

import shlex
from collections.abc import Sequence

from meshtrain.planning.hardware.machines import Hardware

# A zone that offers each of the TPUs which `meshtrain-launch tpu` can rent.
_ZONES = {"v4": "us-central2-b", "v5e": "us-west4-a", "v5p": "us-east5-a", "v6e": "us-east5-b"}
_BUCKET = '"${BUCKET:?set BUCKET to a gs:// folder of yours}"'
_LINE_LENGTH = 100


def launch_command(
    hardware: Hardware | None, flags: Sequence[str], model_dir: str, needs_files: bool
) -> str:
    """The command, on several lines. It asks the shell for what only the user knows.

    Args:
        hardware: None for the devices at hand.
        flags: meshtrain's, but for `--model_dir`.
        needs_files: Whether the run reads files from the current folder.
    """
    start, folder = ["meshtrain"], shlex.quote(model_dir)
    if hardware and hardware.chip.platform == "tpu":
        if "://" not in model_dir:  # A pod's hosts share no disk.
            folder = f"{_BUCKET}/{shlex.quote(model_dir.rpartition('/')[2])}"
        start = _on_tpus(hardware, needs_files)
    elif hardware and hardware.islands > 1:
        sizes = f"--nodes={hardware.islands}", f"--gpus-per-node={hardware.grid[0]}"
        start = ["meshtrain-launch slurm", *sizes, "--"]
    return _wrapped([*start, *map(_quoted, flags), f"--model_dir={folder}"])


def _quoted(flag: str) -> str:
    """A gin value is full of single quotes, so it takes double ones where those are safe."""
    name, _, value = flag.partition("=")
    if "'" in value and shlex.quote(name) == name and not set(value) & set('"$`\\!'):
        return f'{name}="{value}"'
    return shlex.quote(flag)


def _on_tpus(hardware: Hardware, needs_files: bool) -> list[str]:
    if hardware.chip.name not in _ZONES:
        return ["meshtrain", "--multihost"]  # For each host of a pod that is rented by other means.
    one_slice = hardware.with_count(hardware.island_size)
    words = ["meshtrain-launch tpu persist", "--name=meshtrain"]
    words += [f'--zone="${{ZONE:-{_ZONES[hardware.chip.name]}}}"', f"--type={one_slice.name}"]
    if hardware.islands > 1:
        words.append(f"--slices={hardware.islands}")
    if needs_files:
        words.append("--files=.")
    return [*words, "--"]


def _wrapped(words: Sequence[str]) -> str:
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < _LINE_LENGTH:
            lines[-1] += f" {word}"
        else:
            lines.append(f"    {word}")
    return " \\\n".join(lines)
