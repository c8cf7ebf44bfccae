"""Reading and exporting a little at a time, and on several hosts."""

import json
import pathlib
import re
import signal
import weakref

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

from meshtrain import UserError
from meshtrain.pretrained import exchange, writing
from meshtrain.pretrained.tensor_files import Entry, TensorWriter
from meshtrain.training.model.weights import trained_weights
from tests.helpers import collectives, make_run
from tests.pretrained.comparison import load, relative_error, their_logits
from tests.pretrained.random_models import save_model
from tests.pretrained.test_sources import IDS, upload
from tests.processes import finish, hosts

EXPORT = "--gin_file=configs/lm.gin", "--mode=export"
SMALL_PIECES = """
from meshtrain.pretrained import exchange, writing

writing.MAX_FILE_BYTES = 100_000
exchange._MAX_GATHERED_BYTES = 50_002
"""
COUNTING = """
import atexit, sys, gcsfs

fetched, request = [], gcsfs.GCSFileSystem._request

async def counted(self, method, path, *arguments, **options):
    response = await request(self, method, path, *arguments, **options)
    if "safetensors?alt=media" in path:
        fetched.append(len(response[-1]))
    return response

gcsfs.GCSFileSystem._request = counted
atexit.register(lambda: print(f"fetched {sum(fetched)} bytes", file=sys.stderr))
"""
KILLED_BEFORE_CLOSING = """
import os, signal, time, jax
from meshtrain.pretrained.tensor_files import TensorWriter

def die(self):
    time.sleep(1)  # The first host has finished its own files by now.
    os.kill(os.getpid(), signal.SIGKILL)

if jax.process_index() == 1:
    TensorWriter.close = die
"""


def files(folder):
    return {path.name: path.read_bytes() for path in epath.Path(folder).iterdir()}


@pytest.mark.slow
def test_two_hosts_each_fetch_half_of_a_checkpoint_and_export_what_one_does(
    cli, bucket, monkeypatch
):
    """GPT-2 fuses three variables in a tensor, and FSDP cuts across the rows of half of them."""
    config, model, _ = save_model("saved", "gpt2", {"n_embd": 64, "n_layer": 4})
    upload(pathlib.Path("saved"), bucket)
    pathlib.Path("small_pieces.py").write_text(SMALL_PIECES)
    pathlib.Path("counting.py").write_text(COUNTING)
    flags = "--module_import=small_pieces", "--module_import=counting", "--cpu_devices=2"
    layout = {"MESH_SHAPE": "batch:2,stage:2", "STORAGE_LAYOUT": "d_model:batch"}
    outputs = finish(2, *EXPORT, *flags, f"--export_dir={bucket}/two", PRETRAINED=bucket, **layout)

    size = pathlib.Path("saved/model.safetensors").stat().st_size
    fetched = [int(re.search(r"fetched (\d+) bytes", output)[1]) for output in outputs]
    assert fetched == pytest.approx([size / 2] * 2, rel=0.03)

    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 100_000)
    cli(*EXPORT, "--export_dir=one", PRETRAINED="saved")
    assert files(f"{bucket}/two") == files("one")
    index = json.loads(files("one")["model.safetensors.index.json"])
    assert len(set(index["weight_map"].values())) > 8
    assert relative_error(their_logits(load(config, "one"), IDS), their_logits(model, IDS)) == 0
    print(f"Of {size:,} bytes, the hosts fetched {fetched}")


@pytest.mark.slow
def test_an_export_that_loses_a_host_does_not_load(cli):
    save_model("saved", "gpt2", {"n_embd": 64})
    pathlib.Path("killed.py").write_text(SMALL_PIECES + KILLED_BEFORE_CLOSING)
    flags = *EXPORT, "--export_dir=out", "--gin.PRETRAINED=saved"
    with hosts(2, *flags, "--module_import=killed", "--host_timeout=15") as (first, second):
        second.ends_with(-signal.SIGKILL)
        assert first.process.wait(120) != 0
    assert {name.rpartition(".")[2] for name in files("out")} == {"safetensors"}
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained("out")
    assert "as an export that was stopped leaves it" in cli(*flags, status=2).err


@pytest.fixture
def llama(tmp_path):
    """An export, the function that reads its variables, and an empty folder."""
    save_model(tmp_path / "saved", "llama")
    run = make_run("configs/lm.gin", PRETRAINED=tmp_path / "saved")
    variables, vocabulary = run.lowering.graph.all_variables, run.corpus.encoder.tokenizer
    folder = epath.Path(tmp_path / "out")
    folder.mkdir()
    return (
        writing.Export(run.model, variables, vocabulary, 20),
        trained_weights(run.loaded)[1].variables,
        folder,
    )


def test_a_variable_is_freed_before_the_next_is_read(llama):
    export, read, folder = llama
    handed_out = []

    def watched(names):
        assert all(reference() is None for reference in handed_out)
        arrays = read(names)
        handed_out.extend(map(weakref.ref, arrays.values()))
        return arrays

    export.write_weights(folder, watched)
    assert len(handed_out) == 12


def test_the_config_is_written_last(llama, monkeypatch):
    """A public model's tokenizer brings a config.json of its own along."""
    export, _, folder = llama
    written = []
    monkeypatch.setattr(type(folder), "write_bytes", lambda path, _: written.append(path.name))
    export.write_description(folder)
    assert "tokenizer.json" in written
    assert written.index("config.json") == len(written) - 1


def test_a_failure_halfway_leaves_no_file(llama):
    export, read, folder = llama

    def damaged(names):
        if "output_embedding" in names:
            assert files(folder)
            raise UserError("damaged")
        return read(names)

    with pytest.raises(UserError, match="damaged"):
        export.write_weights(folder, damaged)
    assert not files(folder)


@pytest.mark.skipif(not pathlib.Path("/dev/full").exists(), reason="needs a full disk")
def test_a_write_that_fails_in_the_background_is_raised():
    writer, tensor = TensorWriter(), np.zeros(2**16, np.float32)
    writer.begin_file(epath.Path("/dev/full"), {"a": Entry.of(tensor.shape, tensor.dtype)})
    writer.write(tensor)
    with pytest.raises(OSError, match="No space"):
        writer.close()


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=1, max_size=4))
def test_the_library_reads_what_is_written(tmp_path_factory, shapes):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("written") / "file"
    tensors = {f"é{i}": rng.normal(size=x).astype(np.float16) for i, x in enumerate(shapes)}
    writer = TensorWriter()
    writer.begin_file(epath.Path(path), {x: Entry.of(y.shape, y.dtype) for x, y in tensors.items()})
    for tensor in tensors.values():
        writer.write(tensor)
    writer.close()
    np.testing.assert_equal(safetensors.numpy.load_file(path), tensors)


def test_a_layer_of_a_pipeline_is_gathered_without_the_rest_of_its_stack():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("stage", "model"))
    sharding = NamedSharding(mesh, PartitionSpec("stage", None, "model"))
    stack = np.arange(12 * 3 * 4, dtype=np.float32).reshape(12, 3, 4)
    variable = jax.device_put(stack, sharding)
    for number, layer in enumerate(stack):
        np.testing.assert_equal(np.asarray(exchange.gathered_layer(variable, 1, number)), layer)
    take, _ = exchange._layer_programs(sharding)
    assert take(variable, (0,)).shape == (2, 3, 4)
    assert not collectives(take.lower(variable, (0,)).compile(), "all-gather")
