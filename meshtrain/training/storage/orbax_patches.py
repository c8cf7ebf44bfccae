"""Two changes to Orbax for which it has no option. Its version is pinned, and tests cover both."""

import os
from typing import Any

from orbax.checkpoint._src.multihost import multihost
from orbax.checkpoint._src.serialization import tensorstore_utils

# A host that has died is found by its heartbeat, so a save may take as long as it needs.
SAVE_SECONDS = 24 * 3600

_S3_ROOT = "/s3-bucket/"
_orbax_spec = tensorstore_utils.build_kvstore_tspec


def patch_orbax() -> None:
    """Lets its hosts wait out an outage, and lets it write to S3, as TensorStore can."""
    multihost._DEFAULT_BARRIER_TIMEOUT = SAVE_SECONDS
    tensorstore_utils.build_kvstore_tspec = _kvstore_spec


def _kvstore_spec(directory: str, *arguments: Any, **options: Any) -> Any:
    """For S3 it is the spec of a local folder, with another driver."""
    if not directory.startswith("s3://"):
        return _orbax_spec(directory, *arguments, **options)
    return _in_s3(_orbax_spec(directory.replace("s3://", _S3_ROOT, 1), *arguments, **options))


def _in_s3(spec: Any) -> Any:
    if isinstance(spec, list):
        return list(map(_in_s3, spec))
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") != "file" or not spec["path"].startswith(_S3_ROOT):
        return {key: _in_s3(value) for key, value in spec.items()}
    bucket, _, path = spec["path"].removeprefix(_S3_ROOT).partition("/")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    server = {"endpoint": endpoint.rstrip("/")} if endpoint else {}
    return {"driver": "s3", "bucket": bucket, "path": path, **server}
