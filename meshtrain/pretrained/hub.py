"""A model on Hugging Face's hub, at one commit. Its weights are fetched only as they are read."""

import contextlib
import functools
import shutil
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.paths.retries import PASSING_STATUSES, patiently
from meshtrain.pretrained.tensor_files import WeightFile

# The commit that each name stands for. A run's folder keeps these, and a resume puts them back.
commits: dict[str, str] = {}

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to a token of yours, on every host"
_TIMEOUT_SECONDS = 60
_has_answered = False


def _is_passing(error: BaseException) -> bool:
    """A machine that has never reached the hub is offline, and is told so at once."""
    if (response := getattr(error, "response", None)) is not None:
        return response.status_code in PASSING_STATUSES
    return _has_answered and any(x.__name__ == "TransportError" for x in type(error).__mro__)


_patiently = patiently("Hugging Face", _is_passing)


def download(name: str, patterns: tuple[str, ...]) -> epath.Path:
    """Downloads the matching files of `model` or `model@revision`, and returns their folder."""
    model, _, revision = name.partition("@")
    with _explained(model, revision):
        folder = epath.Path(_snapshot(model, commits.get(name, revision), patterns))
    commits[name] = folder.name
    return folder


@functools.cache
@_patiently
def _snapshot(model: str, revision: str, patterns: tuple[str, ...]) -> str:
    import huggingface_hub

    global _has_answered
    folder = huggingface_hub.snapshot_download(
        model, revision=revision or None, allow_patterns=list(patterns)
    )
    _has_answered = True
    return folder


class HubFile(WeightFile):
    """A file of a model that `download` has opened. Unless it is cached, it is read in parts."""

    def __init__(self, name: str, path: epath.Path) -> None:
        super().__init__(path)
        self._model, self._commit = name.partition("@")[0], commits[name]
        self._metadata: Any = None

    def exists(self) -> bool:
        from huggingface_hub.errors import RemoteEntryNotFoundError

        with _explained(self._model, self._commit), contextlib.suppress(RemoteEntryNotFoundError):
            return self.path.exists() or bool(_patiently(self._locate)())
        return False

    @property
    def is_remote(self) -> bool:
        return not self.path.exists()

    def size(self) -> int:
        if not self.is_remote:
            return super().size()
        with _explained(self._model, self._commit):
            return int(_patiently(self._locate)().size)

    def will_be_read(self) -> None:
        """One host reads all of it, and so keeps it for its next run, if there is room."""
        if self.is_remote and jax.process_count() == 1:
            import huggingface_hub

            if shutil.disk_usage(self.path.parent).free > 2 * self.size():
                fetch = _patiently(huggingface_hub.hf_hub_download)
                with _explained(self._model, self._commit):
                    fetch(self._model, self.path.name, revision=self._commit)

    def read(self, start: int, end: int) -> bytes:
        if not self.is_remote or start >= end:
            return super().read(start, end)
        with _explained(self._model, self._commit):
            return _patiently(self._read_remotely)(start, end)

    def _locate(self) -> Any:
        """The hub limits these requests, and not those to the address that it gives."""
        import huggingface_hub

        url = huggingface_hub.hf_hub_url(self._model, self.path.name, revision=self._commit)
        self._metadata = self._metadata or huggingface_hub.get_hf_file_metadata(url)
        return self._metadata

    def _read_remotely(self, start: int, end: int, may_have_expired: bool = True) -> bytes:
        from huggingface_hub import constants, utils

        url, headers = self._locate().location, {"Range": f"bytes={start}-{end - 1}"}
        if urllib.parse.urlparse(url).netloc == urllib.parse.urlparse(constants.ENDPOINT).netloc:
            headers |= utils.build_hf_headers()  # No other host is shown the token.
        response = utils.get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
        if response.status_code in (401, 403) and may_have_expired:  # The address is signed.
            self._metadata = None
            return self._read_remotely(start, end, may_have_expired=False)
        utils.hf_raise_for_status(response)
        return response.content if response.status_code == 206 else response.content[start:end]


@contextlib.contextmanager
def _explained(model: str, revision: str) -> Iterator[None]:
    """Also hides the progress bars from a log."""
    from huggingface_hub import utils

    hides_bars = not (sys.stderr.isatty() or utils.are_progress_bars_disabled())
    if hides_bars:
        utils.disable_progress_bars()
    try:
        yield
    except Exception as error:  # The hub's client has no common base for its errors.
        raise UserError(f"PRETRAINED: {_explanation(error, model, revision)}") from error
    finally:
        if hides_bars:
            utils.enable_progress_bars()


def _explanation(error: Exception, model: str, revision: str) -> str:
    """Says why the download failed, and what would work."""
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            page = f"{constants.ENDPOINT}/{model}"
            return f"{model} is gated. Ask for access at {page}. Then {_LOG_IN}."
        case errors.RevisionNotFoundError():
            return (
                f"{model} has no revision {revision!r}. "
                "After the @, name a branch, a tag or a commit."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{model} is not a folder here, and Hugging Face shows no such model. "
                f"Check the name. If the model is private, {_LOG_IN}."
            )
    cause = str(error).strip().partition("\n")[0]
    return (
        f"{model} is not a folder here, and Hugging Face did not give it ({cause}). "
        "Check the name, or download the model elsewhere and name its folder."
    )
