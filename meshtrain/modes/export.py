"""The `export` mode: writes a checkpoint as a folder that transformers loads."""

import contextlib
import functools
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from meshtrain.language import UserError
from meshtrain.layers.lora import LoRA
from meshtrain.models import LanguageModel
from meshtrain.modes.job import Job
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.pretrained import hub
from meshtrain.pretrained.adapter_export import AdapterExport
from meshtrain.pretrained.reading import CONFIG_FILE, PublicCheckpoint
from meshtrain.pretrained.writing import Export
from meshtrain.training import hosts
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.model.packed import rounded
from meshtrain.training.model.sources import WeightSources, checkpoint_in
from meshtrain.training.model.weights import Read, folded, from_public_checkpoint, trained_weights
from meshtrain.training.storage.checkpoints import names_in
from meshtrain.training.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    run = job.ready_run(training=False, with_method=False)
    model = run.loaded
    step, (read, _) = trained_weights(model)
    folder = epath.Path(job.export_dir or run.folder.path / "export" / str(step))
    if (token_ids := model.encoder.token_ids) is None:
        raise UserError("export writes models of text, and transformers has no class for this one")
    variables = [x for x in model.variables.values() if not model.definition.is_added(x.name)]
    original = _original(model.sources) if isinstance(run.model, LanguageModel) else None
    hosts.agree("whether they can read PRETRAINED", {"can read it": bool(original)})
    export = Export(run.model, variables, model.encoder.tokenizer, token_ids.size, original)
    try:
        _make_empty_folder(folder)
        logger.info("Writing %d file(s) of weights to %s.", len(export.weight_files), folder)
        if lora := run.lora:
            _write_adapter(model, lora, read, export, folder / "adapter")
        export.write_weights(folder, functools.partial(folded, model, read))
        hosts.wait()
        if hosts.is_first():
            export.write_description(folder)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror or error}") from error
    logger.info("Wrote step %d to %s, as a %s.", step, folder, export.architecture)


def _original(sources: WeightSources) -> PublicCheckpoint | None:
    """The public checkpoint that the weights began as, through any other runs, if it is there."""
    name, earlier, seen = sources.pretrained, sources.initial_checkpoint_path, set()
    with contextlib.suppress(UserError):
        while earlier and not name and earlier not in seen:
            seen.add(earlier)
            run = RunFolder(checkpoint_in(epath.Path(earlier)).path.parent.parent)
            name, earlier = map(run.saved_text, ("PRETRAINED", "INITIAL_CHECKPOINT_PATH"))
            hub.commits |= run.read_commits()
        return PublicCheckpoint(name) if name else None
    return None


def _write_adapter(
    model: LoadedModel, lora: LoRA, read: Read, export: Export, folder: epath.Path
) -> None:
    assert model.encoder.token_ids
    gathered = jax.jit(lambda arrays: arrays, out_shardings=model.lowering.sharding_of_split({}))

    def to_host(names: Sequence[str]) -> dict[str, np.ndarray]:
        return dict(jax.device_get(gathered(folded(model, read, names))))

    variables, size = list(model.variables.values()), model.encoder.token_ids.size
    adapter = AdapterExport(
        lora, model.definition.model, export.family, variables, size, to_host, export.text_module
    )
    if not adapter.adapts_a_module:
        logger.warning("No adapter is written, since every adapted module is also trained whole.")
        return
    base = model.sources.pretrained if _is_the_base(model, read) else None
    if not base:
        logger.warning(
            "The adapter names no base model, since PRETRAINED is not a plain checkpoint of the "
            "weights that the run froze. The merged model is complete."
        )
    if hosts.is_first():
        adapter.write(folder, base, next(iter(model.packed_dtypes.values()), None))
        export.write_tokenizer(folder)


def _is_the_base(model: LoadedModel, read: Read) -> bool:
    """Whether `PRETRAINED` still has the frozen weights. A hub's are not fetched to see."""
    if not (name := model.sources.pretrained):
        return False
    if not (name.startswith("/") or is_in_bucket(name)):
        with contextlib.suppress(UserError):  # The hub may be out of reach.
            return not model.sources.public_checkpoint.adapter
        return True
    if not epath.Path(name).exists():  # It may be on another machine.
        return True
    try:
        if model.sources.public_checkpoint.adapter:
            return False
        read_base, gaps = from_public_checkpoint(model)
    except UserError:
        return False

    def is_unchanged(name: str, dtype: np.dtype) -> bool:
        ours, theirs = (rounded(model, name, x([name])[name]) for x in (read, read_base))
        return bool(jnp.array_equal(ours.astype(dtype), theirs.astype(dtype)))

    # A head is saved whole, with its classes in the run's order.
    frozen = [x for x in model.variables.values() if x.is_frozen and "classes" not in x.shape]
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
