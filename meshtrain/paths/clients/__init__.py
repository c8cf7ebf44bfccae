"""gcsfs and s3fs as a long run needs them. fsspec imports each only if a path has its scheme."""

from typing import Any


class FlatAndUncached:
    """What both have in common."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Other hosts and TensorStore write behind its back, so a cached listing hides their files.
        super().__init__(*arguments, **options | {"use_listings_cache": False})

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A bucket needs no folders. Left alone, this creates a bucket that it cannot see."""

    makedirs = mkdir
