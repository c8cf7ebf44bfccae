"""Buckets on loopback: moto for S3, and gcp-storage-emulator with what TensorStore needs besides.

Usage: python -m tests.emulator   (prints the variables that lead to it, and serves until stopped)
"""

import contextlib
import functools
import http.server
import io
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
        match = re.search(r"/o/([^?]+)|[?&]name=([^&]+)", self.path)
        name = unquote(match[1] or match[2]) if match else ""
        if not match and "ifGenerationMatch" in self.path:  # gcsfs names it in the body.
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.rfile = io.BytesIO(body)
            name = re.search(rb'"name": "([^"]*)"', body)[1].decode()
        try:
            found = self.storage.get_file_obj(BUCKET, name)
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
        return environment_for("gs", self.server_port)


def environment_for(scheme, port):
    """Leads fsspec, TensorStore and Orbax to a port, and keeps them from any real credentials."""
    address = f"127.0.0.1:{port}"
    if scheme == "s3":
        return {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ENDPOINT_URL_S3": f"http://{address}",
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_SHARED_CREDENTIALS_FILE": "/no/credentials",
            "AWS_CONFIG_FILE": "/no/config",
        }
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


@contextlib.contextmanager
def running_s3():
    """Gives the port."""
    import requests
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        _, port = server.get_host_and_port()
        requests.put(f"http://127.0.0.1:{port}/{BUCKET}", timeout=30).raise_for_status()
        yield port
    finally:
        server.stop()


if __name__ == "__main__":
    with running_emulator() as emulator:
        print("export", *(f"{k}={v}" for k, v in emulator.environment.items()), flush=True)
        threading.Event().wait()
