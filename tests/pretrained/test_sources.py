"""Where `PRETRAINED` reads from: a mock of the hub on loopback, a bucket, and odd folders."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import gcsfs
import numpy as np
import pytest
import safetensors.torch
import torch
from etils import epath

from meshtrain import UserError
from meshtrain.pretrained.tensor_files import WeightFile, stored_tensors
from tests.helpers import losses
from tests.pretrained.comparison import our_logits, relative_error, their_logits
from tests.pretrained.random_models import save_model
from tests.processes import finish

IDS = [3, 4, 5, 6, 7]
COMMITS = {"main": "a" * 40, "v1": "b" * 40, "refs/pr/1": "c" * 40}
TOKEN = "hf_of_the_mock"

OPEN_EACH = """
import json, sys
from meshtrain import UserError
from meshtrain.pretrained.reading import PublicCheckpoint

def layers_or_message(name):
    try:
        return PublicCheckpoint(name).settings["num_layers"]
    except UserError as error:
        return str(error)

print(json.dumps({name: layers_or_message(name) for name in sys.argv[1:]}))
"""


class MockHub(http.server.BaseHTTPRequestHandler):
    """Has `org/open` and `org/gated`. Each commit is a folder under the server's `root`."""

    def do_GET(self):
        parts = urllib.parse.urlparse(self.path).path.removeprefix("/api/models").split("/")[1:]
        _, model, action, revision, file = [*map(urllib.parse.unquote, parts), "", "", ""][:5]
        commit = COMMITS.get(revision or "main", revision)
        folder = self.server.root / commit
        has_token = self.headers["Authorization"] == f"Bearer {TOKEN}"
        self.server.requests.append((self.command, file, self.headers["Range"]))
        if self.server.refusals:
            self.reply(self.server.refusals.pop())
        elif model not in ("open", "gated"):
            self.reply(401, error="RepoNotFound")
        elif not folder.is_dir():
            self.reply(404, error="RevisionNotFound")
        elif action == "resolve" and model == "gated" and not has_token:
            self.reply(401, error="GatedRepo")
        elif action == "resolve" and not (folder / file).exists():
            self.reply(404, error="EntryNotFound")
        elif action == "resolve" and self.headers["Range"]:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.reply(206, (folder / file).read_bytes()[first : last + 1], commit)
        elif action == "resolve":
            self.reply(200, (folder / file).read_bytes(), commit)
        elif action == "tree":
            files = [
                {
                    "type": "file",
                    "path": x.name,
                    "size": x.stat().st_size,
                    "oid": oid(x.read_bytes()),
                }
                for x in folder.iterdir()
            ]
            self.reply(200, json.dumps(files).encode())
        else:
            files = [{"rfilename": x.name} for x in folder.iterdir()]
            self.reply(200, json.dumps({"id": model, "sha": commit, "siblings": files}).encode())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", commit="", error=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": oid(body)}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It is for new processes, since the hub's client reads its environment only once."""
    for layers, commit in enumerate(COMMITS.values(), 1):
        save_model(tmp_path / commit, "llama", {"num_hidden_layers": layers})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.root, server.requests, server.refusals = tmp_path, [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if "HF_" in name]:
            monkeypatch.delenv(name)
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
        }
        variables |= {"HF_HOME": str(tmp_path / "home[1]"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


def open_from_hub(*names, **variables):
    command = [sys.executable, "-c", OPEN_EACH, *names]
    return json.loads(subprocess.check_output(command, env=os.environ | variables, timeout=120))


@pytest.mark.slow
def test_hosts_fetch_only_their_shares_and_a_run_keeps_its_commit(cli, hub, tmp_path, monkeypatch):
    def ranges_read():
        found = [
            x for method, file, x in hub.requests if (method, file) == ("GET", "model.safetensors")
        ]
        hub.requests.clear()
        return sum(int(last) + 1 - int(first) for first, last in (x[6:].split("-") for x in found))

    lm, weights = "--gin_file=configs/lm.gin", tmp_path / COMMITS["main"] / "model.safetensors"
    header = 8 + int.from_bytes(weights.read_bytes()[:8], "little")
    settings = {"MIXTURE_OR_TASK_NAME": "synthetic", "TASK_FEATURE_LENGTHS": {"targets": 8}}
    settings |= {"BATCH_SIZE": 2, "MAX_EVAL_EXAMPLES": 2}
    hub.refusals += [429, 503]
    finish(2, lm, "--model_dir=run", **settings, PRETRAINED="org/open", TRAIN_STEPS=1)
    assert (ranges_read() - weights.stat().st_size + header) % header == 0
    assert not list(tmp_path.glob("home*/**/*.safetensors"))
    cli(lm, "--model_dir=local", **settings, PRETRAINED=weights.parent, TRAIN_STEPS=1)
    assert losses("run") == pytest.approx(losses("local"), rel=1e-5)

    monkeypatch.setitem(COMMITS, "main", COMMITS["v1"])  # Which has other sizes.
    finish(1, lm, "--model_dir=run", **settings, PRETRAINED="org/open", TRAIN_STEPS=2)
    assert ranges_read() % header == 0
    assert not list(tmp_path.glob("home*/**/*.safetensors"))


@pytest.mark.slow
def test_the_hub_gives_a_revision_and_a_refusal_says_what_to_do(hub):
    layers = {"org/open": 1, "org/open@v1": 2, "org/open@refs/pr/1": 3, f"org/open@{'b' * 40}": 2}
    found = open_from_hub(*layers, "org/open@v9", "org/gated", "org/private")
    assert {name: found[name] for name in layers} == layers
    assert "org/open has no revision 'v9'" in found["org/open@v9"]
    assert "org/gated is gated. Ask for access at http://127.0.0.1:" in found["org/gated"]
    assert "shows no such model" in found["org/private"]
    for name in ("org/gated", "org/private"):
        assert "`hf auth login`, or set HF_TOKEN" in found[name]
    assert open_from_hub("org/gated", HF_TOKEN=TOKEN) == {"org/gated": 1}


def test_a_folders_name_is_no_pattern_and_has_no_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "x[1]*?{a,b} %#é@v1"
    config, model, _ = save_model(name, "llama", max_shard_size="10KB")
    assert relative_error(our_logits(config, name, IDS), their_logits(model, IDS)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_each_type_of_float_is_read(tmp_path, dtype):
    tensors = {"a": torch.randn(3, 5).to(dtype), "b": torch.randn(7).to(dtype)}
    safetensors.torch.save_file(tensors, tmp_path / "file", {"format": "pt"})
    found = {
        x.name: x.read().astype(float)
        for x in stored_tensors(WeightFile(epath.Path(tmp_path / "file")))
    }
    np.testing.assert_equal(found, {name: x.double().numpy() for name, x in tensors.items()})


def test_a_cut_file_and_a_quantised_tensor_are_refused(tmp_path):
    path = epath.Path(tmp_path / "file")
    safetensors.torch.save_file({"a": torch.zeros(8, dtype=torch.int8)}, path)
    with pytest.raises(UserError, match="a is of the type I8"):
        stored_tensors(WeightFile(path))[0].read()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"is damaged: it has \d+ bytes"):
        stored_tensors(WeightFile(path))


def upload(folder, destination):
    for file in folder.iterdir():
        epath.Path(destination, file.name).write_bytes(file.read_bytes())


def test_a_model_is_read_from_a_bucket(tmp_path, any_bucket):
    bucket = any_bucket
    config, model, _ = save_model(tmp_path, "llama", max_shard_size="10KB")
    upload(tmp_path, name := f"{bucket}/x[1] #é@v1")
    assert relative_error(our_logits(config, name, IDS), their_logits(model, IDS)) < 1e-5
    with pytest.raises(UserError, match=f"cannot read {bucket}/absent/config.json"):
        our_logits(config, f"{bucket}/absent", IDS)


@pytest.mark.slow
def test_a_tensor_is_read_from_a_bucket_without_the_rest_of_its_file(tmp_path, bucket, monkeypatch):
    tensors = {str(i): torch.full([2**18], float(i)) for i in range(64)}  # 1 MiB each.
    safetensors.torch.save_file(tensors, tmp_path / "file")
    upload(tmp_path, bucket)
    sizes, request = [], gcsfs.GCSFileSystem._request

    async def measured(*arguments, **options):
        response = await request(*arguments, **options)
        sizes.append(len(response[-1]))
        return response

    monkeypatch.setattr(gcsfs.GCSFileSystem, "_request", measured)
    (tensor,) = (
        x for x in stored_tensors(WeightFile(epath.Path(bucket, "file"))) if x.name == "40"
    )
    assert (tensor.read() == 40).all()
    print(f"Reading a header and one tensor fetched {sum(sizes):,} bytes")
    assert 2**20 < sum(sizes) < 2**20 + 2**14
