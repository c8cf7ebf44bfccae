"""Keeps a checkpoint's weights with the vocabulary that they were trained on."""

from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.tokenizer_files import load_vocabulary, pieces_of, saved_files
from meshtrain.data.text.vocabulary import SentencePiece, Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.training.storage.checkpoints import Checkpoint
from meshtrain.training.storage.checksums import file_checksums
from meshtrain.training.storage.run_folder import RunFolder

_ADVICE = (
    "The weights mean nothing with another vocabulary, so none is trained in its place. Put the "
    "original back. If it came from VOCABULARY or PRETRAINED, remove the folder to copy it again."
)


def saved_vocabulary(checkpoint: Checkpoint) -> Vocabulary | None:
    """The vocabulary in the checkpoint's run folder, once verified; or None if there is none."""
    run = _run_of(checkpoint)
    folder, found = run.vocabulary, file_checksums(run.read_vocabulary())
    if not found:
        return None
    recorded = checkpoint.metadata["vocabulary"] or {}
    for name, checksum in recorded.items():
        if found.get(name) != checksum:
            raise UserError(
                f"{folder / name} is missing, cut short or changed: it does not match the "
                f"checksum in {checkpoint.path}. {_ADVICE}"
            )
    vocabulary = load_vocabulary(folder, is_a_copy=True)
    # With no checksum, a SentencePiece model that is cut between two pieces would load.
    if not recorded and isinstance(vocabulary, SentencePiece) and not vocabulary.is_whole:
        raise UserError(f"the SentencePiece model in {folder} is cut short. {_ADVICE}")
    return vocabulary


def check_same_vocabulary(checkpoint: Checkpoint, encoder: Encoder) -> None:
    """Refuses to use a run's own checkpoint with a vocabulary that is not its own."""
    if not _matches_the_checksums(checkpoint, encoder):
        run = _run_of(checkpoint)
        fault = "differs from the task's" if run.read_vocabulary() else "is gone"
        raise UserError(
            f"the vocabulary that {checkpoint.path} was trained with, {run.vocabulary}, {fault}. "
            + _ADVICE
        )


def has_same_ids(checkpoint: Checkpoint, encoder: Encoder) -> bool:
    """Whether each id means in `encoder` what it meant to another run's checkpoint.

    A vocabulary with tokens added at its end passes, and so does the same one in another format.
    """
    if (theirs := saved_vocabulary(checkpoint)) is None:
        return _matches_the_checksums(checkpoint, encoder)
    return have_same_ids(theirs, encoder.tokenizer)


def have_same_ids(first: Vocabulary, second: Vocabulary) -> bool:
    pairs = zip(pieces_of(first), pieces_of(second), strict=False)
    # seqio spells its sentinels with a leading space, and Hugging Face without.
    return all(old.lstrip("▁") == new.lstrip("▁") for old, new in pairs)


def vocabulary_files(encoder: Encoder) -> dict[str, bytes]:
    """What a run's folder keeps of its vocabulary: each file's name and content."""
    return saved_files(encoder.tokenizer) if encoder.token_features else {}


def _matches_the_checksums(checkpoint: Checkpoint, encoder: Encoder) -> bool:
    recorded = checkpoint.metadata["vocabulary"]  # None if it has no checksums.
    if encoder.token_ids is None or recorded == {}:
        return True
    if encoder.vocabulary.existing is None:  # A new one would be trained.
        return False
    if recorded is None:
        return True
    found = file_checksums(vocabulary_files(encoder))
    # A chat template gives no id a meaning.
    names = [name for name in found.keys() & recorded.keys() if not name.endswith(".jinja")]
    return bool(found) and all(found[name] == recorded[name] for name in names)


def _run_of(checkpoint: Checkpoint) -> RunFolder:
    return RunFolder(checkpoint.path.parent.parent)
