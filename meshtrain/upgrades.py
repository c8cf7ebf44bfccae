"""Lifts what earlier releases stored to the form of today's, as it is read. No file is changed.

    format 1    commit 9847f54
    format 2    commit 29a6bf5, whose prepared folders are stores of version 1

So the rest of the code knows one form of each record. Two things cannot be lifted, and need code of
their own: the batches of `data/older_runs.py`, and the checksums of `data/store/version_1.py`.
"""

import ast
import datetime
import io
import json
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

Json = dict[str, Any]

_SOURCE = re.compile(
    r"(?:(?P<weight>\S+) of )?(?P<examples>\d+) examples [a-z ]+ checksum (?P<checksum>\w+)"
)
_TFRECORDS = re.compile(r"\d+ file\(s\) of (?P<bytes>[\d,]+) bytes")
# The defaults of format 2's file formats and objectives, but for those that are None.
_DEFAULTS = {
    "encoding": "utf-8",
    "unit": "line",
    "inputs_column": "inputs",
    "targets_column": "targets",
    "inputs_prefix": "",
    "noise_density": 0.15,
    "mean_span_length": 3.0,
}


def checkpoint_metadata(saved: Json, saved_at: Callable[[], float]) -> Json:
    """Format 1 has no checksums, schedules or count of tokens. Neither says when its run began."""
    version = saved["format_version"]
    if version > 2:
        return saved
    absent: Json = {
        "arrays": {},
        "vocabulary": None,
        "schedules": {},
        "is_interim": False,
        "frozen": {},
        "frozen_models": {},
        "packed": {},
    }
    return {
        **absent,
        "progress": {"tokens": None, "data_start": [0, 0]},
        **saved,
        "data": _data_identity(saved["data"]) if "data" in saved else None,
        "began": {"format": version, "date": str(datetime.date.fromtimestamp(saved_at()))},
    }


def _data_identity(saved: Json) -> Json:
    """These formats describe the data in a sentence."""
    words = saved["training data"]
    identity = {
        "batch_size": saved["BATCH_SIZE"],
        "shards": saved["DATA_SHARDS"],
        "seed": saved["RANDOM_SEED"],
        "packing": saved["packing"],
        "features": {
            key.removeprefix("feature "): x
            for key, x in saved.items()
            if key.startswith("feature ")
        },
    }
    content: Json = {"in_chunks": "data format" not in saved}
    if tfrecords := _TFRECORDS.fullmatch(words):
        content["sources"] = [{"checksum": int(tfrecords["bytes"].replace(",", ""))}]
    elif _SOURCE.match(words):
        content["sources"] = [
            {
                "examples": int(source["examples"]),
                "checksum": int(source["checksum"], 16),
                "weights": {0: float(source["weight"] or 1)},
            }
            for source in _SOURCE.finditer(words)
        ]
    else:
        content["task"], _, content["split"] = words.rpartition(", split ")
        content["in_chunks"] &= content["task"] != "synthetic"
    return identity | {"content": content}


def data_position(content: bytes, metadata: Json) -> bytes:
    """A shard's npz. It counted batches, and for synthetic data a task's chunks, one a batch."""
    if metadata["format_version"] > 2:
        return content
    arrays, data = dict(np.load(io.BytesIO(content))), metadata["data"]
    if data["content"].get("task") == "synthetic":
        unused_rows = len(arrays.get(next(iter(data["features"])), ()))
        arrays = {"batches": arrays["_chunks"] - unused_rows * data["shards"] // data["batch_size"]}
    if "batches" in arrays:
        weights = [source["weights"][0] for source in data["content"].get("sources", ())]
        rows = arrays["batches"] * data["batch_size"]
        arrays = {"rows": rows, "sequence": json.dumps({"weights": weights})}
    elif "_chunks" in arrays:
        arrays = {"_chunks_to_skip": 0, "_held": np.frombuffer(b"[]", np.uint8)} | arrays
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def store_recipe(saved: Json) -> Json:
    """Version 1 has its settings as the `repr`s of Python objects."""
    if saved["version"] > 1:
        return saved
    of_pairs = saved["pairs"]
    reading = saved.get("settings", f"TextFiles(inputs_prefix={of_pairs['INPUTS_PREFIX']})")
    return {
        **{key: saved[key] for key in ("version", "tokenizer", "vocabulary_size", "unknown")},
        "files": saved.get("files", ""),
        "reading": _settings(reading),
        "objective": _settings(of_pairs["objective"]),
        "chat": {"chat template": of_pairs["chat template"]},
    }


def store_manifest(saved: Json, read_recipe: Callable[[], Json]) -> Json:
    """Version 1 has only a part of its recipe here, and no findings."""
    if saved["version"] > 1:
        return saved
    recipe = store_recipe({"version": 1, **saved["made_with"], **read_recipe()})
    return saved | {"recipe": recipe, "findings": {}}


def _settings(text: str) -> Json:
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call)
    fields = {keyword.arg or "": ast.literal_eval(keyword.value) for keyword in call.keywords}
    changed = {name: x for name, x in fields.items() if x != _DEFAULTS.get(name)}
    return {"name": ast.unparse(call.func), "fields": changed}


def is_a_whole_config(text: str) -> bool:
    """Format 1's has no closing comment, but its bindings are sorted and these two come late."""
    has_last = "OTHER_OPTIMIZERS = " not in text or "other_optimizers = " in text
    return "Experiment.update = " in text and has_last and text.endswith("\n")


def moved_name(selector: str, imported: Collection[str]) -> str | None:
    """Our class that a saved config spells with a former module, as it must beside a namesake."""
    module, _, name = selector.rpartition(".")
    is_the_users = any(f".{each}".endswith(f".{module}") for each in imported)
    return name if module and not is_the_users else None


def names_operations(graph_fingerprint: str) -> bool:
    """Whether a placement has a hash of the operations of its day, which cannot be made again."""
    return bool(graph_fingerprint) and not graph_fingerprint.startswith("model-")
