"""S3, and the stores that speak its protocol."""

import aiohttp
import s3fs
from botocore import exceptions

from meshtrain.paths.clients import FlatAndUncached
from meshtrain.paths.retries import PASSING_STATUSES, patiently

_DROPPED = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, exceptions.ClientError):
        return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") in PASSING_STATUSES
    return isinstance(error, (*_DROPPED, aiohttp.ClientError, TimeoutError))


_retried = patiently("The bucket", _is_passing)


class Client(FlatAndUncached, s3fs.S3FileSystem):
    _call_s3 = _retried(s3fs.S3FileSystem._call_s3)
    # These two ask for more than that call does.
    _cat_file = _retried(s3fs.S3FileSystem._cat_file)
    _lsdir = _retried(s3fs.S3FileSystem._lsdir)
