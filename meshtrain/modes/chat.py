"""The `chat` mode: a conversation in the terminal. Each reply is printed as it is written."""

import contextlib
import dataclasses
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence

from meshtrain.data.text import chat
from meshtrain.data.text.documents import ASSISTANT, USER, Conversation, Message
from meshtrain.language import UserError
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.modes.job import Job
from meshtrain.training.inference.prediction import LONGEST_REPLY, Predictor
from meshtrain.training.inference.row_files import example_for
from meshtrain.training.model.weights import trained_variables
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    job = dataclasses.replace(job, experiment=job.experiment.with_the_longest_rows)
    run = job.ready_run(training=False, with_method=False)
    if not isinstance(run.model, GenerativeModel):
        raise UserError(f"chat needs a model that writes text, not {type(run.model).__name__}")
    # This refuses a tokenizer with no template.
    chat.prompt_text(Conversation([{"role": USER, "content": "Hi"}]), run.loaded.encoder.tokenizer)
    _, variables = trained_variables(run.loaded)
    logger.info("/system TEXT starts anew with that system message, /clear with none. Ctrl-D ends.")

    messages: list[Message] = []
    for turn, line in enumerate(_lines()):
        command, _, rest = line.partition(" ")
        if command in ("/clear", "/system"):
            messages = [{"role": "system", "content": rest}] if rest else []
            continue
        asked = [*messages, {"role": USER, "content": line}]
        try:
            messages = [*asked, {"role": ASSISTANT, "content": _reply(run, variables, asked, turn)}]
        except UserError as error:
            logger.error("%s", error)


def _lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _reply(run: Run, variables: Arrays, messages: list[Message], call: int) -> str:
    """Prints the reply as it grows, and returns it."""
    with run.corpus.reading("the conversation"):
        prompt = example_for(run.definition, Conversation(messages), False, "the conversation")
    predictor = Predictor(run.loaded, [prompt], LONGEST_REPLY, num_samples=1)
    stops = [*predictor.decoding.stop_strings, *chat.stop_texts(run.loaded.encoder.tokenizer)]
    shown = ""
    for sample in predictor.stream(variables, call):
        text = predictor.text_of(sample)
        text = text if sample.is_done else _settled(text, stops)
        print(text[len(shown) :], end="", flush=True)
        shown = max(shown, text, key=len)
    print()
    return shown


def _settled(text: str, stops: Sequence[str]) -> str:
    """The text, less an end that may be the start of a character or of a stop string."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    starts = (start for stop in stops for start in itertools.accumulate(stop))
    return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))
