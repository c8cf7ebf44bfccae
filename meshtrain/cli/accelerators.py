"""Tells whether this machine has a GPU or a TPU, without a plugin, which may be broken."""

import pathlib
from typing import NamedTuple

_ROOT = pathlib.Path("/")
# Sandboxes and WSL show the driver's files, and hide the PCI bus.
_NVIDIA_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")
_NVIDIA, _GOOGLE = "0x10de", "0x1ae0"  # PCI vendors.
_DISPLAY_CLASS = "0x03"  # NVIDIA also makes switches and bridges.
# From v2 to v8. Google's virtual disks and network cards have other numbers.
_TPU_DEVICES = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")


class Accelerator(NamedTuple):
    """JAX's platform for an accelerator, and the file that shows that the machine has one."""

    platform: str
    file: pathlib.Path


def find_accelerator() -> Accelerator | None:
    """This machine's NVIDIA GPU or TPU, if it has one."""
    for pattern in _NVIDIA_FILES:
        if files := sorted(_ROOT.glob(pattern)):
            return Accelerator("cuda", files[0])
    # The bus shows a card even when its driver did not load, as after an update of the kernel.
    for card in sorted(_ROOT.glob("sys/bus/pci/devices/*")):
        vendor = _read(card / "vendor")
        if vendor == _NVIDIA and _read(card / "class").startswith(_DISPLAY_CLASS):
            return Accelerator("cuda", card)
        if vendor == _GOOGLE and _read(card / "device") in _TPU_DEVICES:
            return Accelerator("tpu", card)
    return None


def _read(file: pathlib.Path) -> str:
    """The file's text, or nothing where a sandbox withholds it."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
