"""Trains two hosts in a bucket behind a proxy that fails, stalls and throttles.

`python -m tests.outage 180` does so in each kind of bucket, with three minutes of errors on end.
"""

import collections
import contextlib
import http.client
import http.server
import os
import random
import sys
import tempfile
import threading
import time
from unittest import mock

from etils import epath

from tests.emulator import environment_for, running_emulator, running_s3
from tests.helpers import TINY, assert_same_run, sentences
from tests.processes import finish, hosts

FAULTS = ["throttle", "fail", "stall", "drop"]
S3_ERROR = b"<Error><Code>%b</Code><Message>Try later.</Message></Error>"


class Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # S3's client waits for a "100 Continue".

    def serve(self):
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.next_fault()
        with contextlib.suppress(ConnectionError):
            if fault == "stall":
                time.sleep(2)
            if fault in ("throttle", "fail"):
                status, code = (429, b"SlowDown") if fault == "throttle" else (503, b"Unavailable")
                self.answer(status, [], S3_ERROR % code)
            elif fault != "drop":
                self.forward(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def forward(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as to:
            headers = {k: x for k, x in self.headers.items() if k.lower() != "expect"}
            to.request(self.command, self.path, body, headers)
            response = to.getresponse()
            self.answer(response.status, response.getheaders(), response.read())

    def answer(self, status, headers, body):
        self.send_response_only(status)
        headers = {k.lower(): x for k, x in headers if k.lower() != "transfer-encoding"}
        for name, value in (
            {"content-length": len(body)} | headers | {"connection": "close"}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))


class FaultyProxy(http.server.ThreadingHTTPServer):
    """One request in fifty meets a fault. Until `down_until`, each does."""

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.port, self.down_until = port, 0
        self.rng, self.counts = random.Random(0), collections.Counter()

    def next_fault(self):
        fault = self.rng.choice(FAULTS) if self.rng.random() < 0.02 else None
        if time.monotonic() < self.down_until:
            fault = self.rng.choice([x for x in FAULTS if x != "stall"])
        self.counts[fault] += 1
        return fault


def train_through_an_outage(bucket, port, seconds):
    """Raises unless the run is the same as one on a disk. Returns the count of each fault."""
    pairs = ["inputs\ttargets", *(f"{x}\t {x}" for x in sentences(300))]
    (data := epath.Path(bucket, "pairs.tsv")).write_text("\n".join(pairs))
    settings = TINY | {"TRAIN_FILE": data, "VOCAB_SIZE": 64, "STORAGE_LAYOUT": "d_model:batch"}
    settings |= {"TASK_FEATURE_LENGTHS": {"targets": 32}, "DATA_SHARDS": 2, "LOG_PERIOD": 1}
    settings |= {"TRAIN_STEPS": 12, "CHECKPOINT_PERIOD": 6}
    lm = "--gin_file=configs/lm.gin"
    finish(2, lm, "--model_dir=unbroken", **settings)
    with FaultyProxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        with (
            mock.patch.dict(os.environ, environment_for(bucket[:2], proxy.server_port)),
            hosts(2, lm, f"--model_dir={bucket}/run", **settings) as every,
        ):
            every[0].wait_for("step 6/12")  # As a save begins, with batches still to read.
            proxy.down_until = time.monotonic() + seconds
            for host in every:
                host.ends_with(0, seconds=seconds + 400)
        proxy.shutdown()
    assert_same_run(f"{bucket}/run", "unbroken", 12)
    return proxy.counts


if __name__ == "__main__":
    from meshtrain.cli.environment import prepare_process

    prepare_process(cpu_devices=None)
    with running_emulator() as gcs, running_s3() as s3:
        for scheme, port in ("gs", gcs.server_port), ("s3", s3):
            os.environ.update(environment_for(scheme, port))
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                counts = train_through_an_outage(f"{scheme}://bucket/a", port, int(sys.argv[1]))
            print(f"{scheme}: the same losses and weights, after {dict(counts)}", flush=True)
