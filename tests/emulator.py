"""Google Cloud Storage on loopback: gcp-storage-emulator, with what TensorStore needs besides.

Usage: python -m tests.emulator   (prints the variables that lead to it, and serves until stopped)
"""

import contextlib
import functools
import http.server
import logging
import re
import threading
from http import HTTPStatus
from urllib.parse import parse_qs, unquote, urlparse

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler, Router
from gcp_storage_emulator.storage import Storage

BUCKET = "bucket"


class Handler(RequestHandler):
    """Adds the generations of objects, by which TensorStore writes atomically, and outages."""

    def serve(self):
        # gcsfs drops the requests whose answers it has stopped needing.
        with self.server.turn, contextlib.suppress(ConnectionError):
            self.generation, query = self.find_generation(), parse_qs(urlparse(self.path).query)
            if status := self.server.refuse(self.command, unquote(self.path)):
                self.answer(status)
            elif query.get("ifGenerationMatch", [self.generation]) != [self.generation]:
                self.answer(HTTPStatus.PRECONDITION_FAILED)
            elif self.generation != "0" and query.get("ifGenerationNotMatch") == [self.generation]:
                self.answer(HTTPStatus.NOT_MODIFIED)
            else:
                Router(self).handle(self.command)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def find_generation(self):
        """That of the object which the request names, or "0" if there is none."""
        name = re.search(r"/o/([^?]+)|[?&]name=([^&]+)", self.path)
        try:
            found = self.storage.get_file_obj(BUCKET, unquote(name[1] or name[2]) if name else "")
        except NotFound:
            return "0"
        return found["generation"]

    def answer(self, status):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def end_headers(self):
        if self.command == "GET":
            self.send_header("x-goog-generation", self.generation)
        super().end_headers()


class Emulator(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        storage = Storage(use_memory_fs=True)
        create_bucket(BUCKET, storage)
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, storage))
        self.turn = threading.Lock()

    def refuse(self, method, url):
        """A test replaces this, to answer some requests with the HTTP status of an error."""

    @property
    def environment(self):
        """Leads gcsfs, TensorStore and Orbax here, and keeps them from any real credentials."""
        address = f"127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials.json",
            "GCE_METADATA_ROOT": address,
            "GCE_METADATA_HOST": address,
            "NO_GCE_CHECK": "true",
        }


@contextlib.contextmanager
def running_emulator():
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    with Emulator() as emulator:
        threading.Thread(target=emulator.serve_forever, daemon=True).start()
        try:
            yield emulator
        finally:
            emulator.shutdown()


if __name__ == "__main__":
    with running_emulator() as emulator:
        print("export", *(f"{k}={v}" for k, v in emulator.environment.items()), flush=True)
        threading.Event().wait()
