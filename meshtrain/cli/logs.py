"""Where the command's log goes, as absl's flags say.

meshtrain's own lines go to standard error as they are. The libraries' go through absl's handler,
from warnings up unless `--verbosity` is given, and less some known noise.
"""

import contextlib
import logging
import os
import sys

from absl import flags as absl_flags
from absl import logging as absl_logging

from meshtrain.language.errors import UserError

LOGGING_FLAGS = ("verbosity", "alsologtostderr", "logtostderr", "log_dir", "stderrthreshold")

# Warnings that sound runs give, and that a user can do nothing about.
_KNOWN_NOISE = (
    "Using an uncached FunctionDataset",  # seqio fears a restart, and ours resume exactly.
    "Using custom data configuration",  # TFDS, for a WMT language pair.
    "Variant folder ",  # TFDS, for a data set that it has yet to prepare.
    "Autotuning cache miss",  # tokamax, for each shape that it has no timings of.
    "NaN or Inf found in input tensor",  # tensorboardX, for a step that is logged as skipped.
)


class ScreenHandler(logging.Handler):
    """Looks standard error up for each line, since the progress bar swaps it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_screen", True):
            with contextlib.suppress(OSError):  # A run goes on when its terminal or pipe is gone.
                print(record.getMessage(), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Sets the handlers and the levels. Call it once the flags are parsed."""
    flags, absl_handler = absl_flags.FLAGS, absl_logging.get_absl_handler()
    absl_logging.use_absl_handler()
    absl_handler.addFilter(_is_worth_showing)

    screen = ScreenHandler()
    if flags["verbosity"].present:
        screen.setLevel(logging.getLogger().level)
    ours = logging.getLogger("meshtrain")
    ours.handlers, ours.propagate = [screen], False
    ours.setLevel(logging.INFO)  # The run's log.txt is whole, whatever the screen shows.

    if flags.log_dir and not flags.logtostderr:
        ours.addHandler(_start_log_file(flags.log_dir))
    else:
        flags["logtostderr"].value = True
    sys.unraisablehook = _report_unless_late_io
    logging.raiseExceptions = False  # A full disk is reported once, by whatever it stops.


def _start_log_file(folder: str) -> logging.Handler:
    """Sends absl's log to a file in `folder`, and returns a handler that writes to it too."""
    absl_handler = absl_logging.get_absl_handler()
    try:
        os.makedirs(folder, exist_ok=True)
        absl_handler.use_absl_log_file("meshtrain", folder)
    except OSError as error:
        raise UserError(f"cannot write to --log_dir {folder}: {error}") from error
    handler = logging.StreamHandler(absl_handler.python_handler.stream)
    handler.setFormatter(absl_logging.PythonFormatter())
    return handler


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """False for known noise, unless the user has asked for the libraries' details."""
    if logging.getLogger().isEnabledFor(logging.INFO):
        return True
    if record.name.startswith("huggingface_hub"):  # It has shown the line itself.
        return False
    return not (record.getMessage().startswith(_KNOWN_NOISE) or _repeats_a_failure(record))


def _repeats_a_failure(record: logging.LogRecord) -> bool:
    """Whether this is a library's traceback of a failed read or write, which meshtrain reports."""
    if record.name == "asyncio":  # It logs each of the other writes that failed alongside.
        return "orbax" in record.getMessage()
    is_from_storage = record.name == "gcsfs" or "orbax" in record.pathname
    return is_from_storage and bool(record.exc_info)


def _report_unless_late_io(unraisable: "sys.UnraisableHookArgs") -> None:
    """After a checkpoint's failure is reported, each of its other reads or writes complains too."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
