"""The `export` mode: writes a checkpoint as a folder that transformers loads."""

import functools
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from meshtrain.language import UserError
from meshtrain.layers.lora import factors_of, is_adapter
from meshtrain.modes.job import Job
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.pretrained.adapter_export import AdapterExport
from meshtrain.pretrained.reading import CONFIG_FILE
from meshtrain.pretrained.writing import Export
from meshtrain.training import hosts
from meshtrain.training.model.weights import Read, from_public_checkpoint, trained_weights
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.checkpoints import names_in

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    run = job.ready_run(training=False)
    step, read = trained_weights(run)
    folder = epath.Path(job.export_dir or run.folder.path / "export" / str(step))
    if (token_ids := run.corpus.token_ids) is None:
        raise UserError("export writes models of text, and transformers has no class for this one")
    variables = [x for x in run.lowering.graph.all_variables if not is_adapter(x.name)]
    export = Export(run.model, variables, run.corpus.vocabulary, token_ids.size)
    try:
        _make_empty_folder(folder)
        logger.info("Writing %d file(s) of weights to %s.", len(export.weight_files), folder)
        if run.experiment.lora:
            _write_adapter(run, read, export, folder / "adapter")
        export.write_weights(folder, functools.partial(_read_merged, run, read))
        hosts.wait()
        if hosts.is_first():
            export.write_description(folder)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror or error}") from error
    logger.info("Wrote step %d to %s, as a %s.", step, folder, export.architecture)


def _read_merged(run: Run, read: Read, names: Sequence[str]) -> Arrays:
    """The named variables, each kernel with any adapter's change added to it."""
    lora, variables, weights = run.experiment.lora, run.lowering.graph.variables, read(names)
    for name in names:
        if lora and name.endswith("kernel") and (factors := factors_of(name))[0] in variables:
            merged = functools.partial(lora.merged, variables[name])
            a, b = map(read(factors).get, factors)
            weights[name] = jax.jit(merged, out_shardings=weights[name].sharding)(
                weights[name], a, b
            )
    return weights


def _write_adapter(run: Run, read: Read, export: Export, folder: epath.Path) -> None:
    experiment, variables = run.experiment, run.lowering.graph.all_variables
    assert experiment.lora
    assert run.corpus.token_ids
    gathered = jax.jit(lambda arrays: arrays, out_shardings=run.lowering.sharding_of_split({}))

    def to_host(names: Sequence[str]) -> dict[str, np.ndarray]:
        return dict(jax.device_get(gathered(_read_merged(run, read, names))))

    size = run.corpus.token_ids.size
    adapter = AdapterExport(experiment.lora, run.model, export.family, variables, size, to_host)
    base = experiment.pretrained if _is_the_base(run, read) else None
    if not base:
        logger.warning(
            "The adapter names no base model, since PRETRAINED is not a plain checkpoint of the "
            "weights that the run froze. The merged model is complete."
        )
    if hosts.is_first():
        adapter.write(folder, base)
        export.write_tokenizer(folder)


def _is_the_base(run: Run, read: Read) -> bool:
    """Whether `PRETRAINED` still has the frozen weights. A hub's model is not fetched to see."""
    name = run.experiment.pretrained
    if not name or not (name.startswith("/") or is_in_bucket(name)):
        return bool(name)
    if not epath.Path(name).exists():  # It may be on another machine.
        return True
    try:
        if run.public_checkpoint.adapter:
            return False
        read_base, gaps = from_public_checkpoint(run)
    except UserError:
        return False

    def is_unchanged(name: str, dtype: np.dtype) -> bool:
        ours, theirs = read([name])[name], read_base([name])[name]
        return bool(jnp.array_equal(ours.astype(dtype), theirs.astype(dtype)))

    # A head is saved whole, with its classes in the run's order.
    frozen = [
        x for x in run.lowering.graph.all_variables if x.is_frozen and "classes" not in x.shape
    ]
    return all(x.name not in gaps and is_unchanged(x.name, x.dtype.master) for x in frozen)


def _make_empty_folder(folder: epath.Path) -> None:
    """Makes the folder, which every host must see. One that holds anything is refused."""
    if hosts.is_first():
        if names := names_in(folder):
            is_cut_short = CONFIG_FILE not in names and any(".safetensors" in x for x in names)
            why = f" (with no {CONFIG_FILE}, as an export that was stopped leaves it)"
            raise UserError(
                f"{folder} is not empty{why if is_cut_short else ''}; remove it, or choose "
                "another --export_dir"
            )
        folder.mkdir(parents=True, exist_ok=True)
    hosts.check_shared(folder, "export folder", "--export_dir")
