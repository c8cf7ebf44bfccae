"""Google Cloud Storage."""

import gcsfs.retry
from google.auth.exceptions import GoogleAuthError, TransportError

from meshtrain.paths.clients import FlatAndUncached
from meshtrain.paths.retries import patiently


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, GoogleAuthError):  # A login that has expired stays so.
        return error.retryable or isinstance(error, TransportError)
    return bool(gcsfs.retry.is_retriable(error))


class Client(FlatAndUncached, gcsfs.GCSFileSystem):
    _call = patiently("The bucket", _is_passing)(gcsfs.GCSFileSystem._call)
