"""A model as lm-eval takes it. Its tokens and limits are those of the transformers backend."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from meshtrain.data.text import chat
from meshtrain.data.text.documents import Conversation
from meshtrain.language import Dimension, UserError
from meshtrain.language.features import token_features
from meshtrain.language.shapes import round_up
from meshtrain.models import Decoding, EncoderDecoder
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training.generation.cache_check import check_cached_decoding
from meshtrain.training.generation.engine import Engine
from meshtrain.training.generation.samples import Request
from meshtrain.training.inference.progress import with_progress
from meshtrain.training.inference.scoring import Scorer
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

try:
    from lm_eval.api.model import TemplateLM
except ImportError:  # Then nothing calls the methods below.
    TemplateLM = object

Ids = Sequence[int]


class Harness(TemplateLM):
    """Answers lm-eval's three kinds of request, on the weights where they lie.

    Args:
        scope: What building a graph of the model must happen within.
    """

    def __init__(
        self,
        model: LoadedModel,
        variables: Arrays,
        scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        super().__init__()
        self._model, self.variables, self._scope = model, variables, scope
        self._calls = itertools.count()
        self.backend = "seq2seq" if isinstance(model.definition.model, EncoderDecoder) else "causal"

    @property
    def eot_token_id(self) -> int | None:
        return self._model.encoder.tokenizer.token_ids.eos

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        bos = self._model.encoder.tokenizer.token_ids.bos
        return (self.eot_token_id or 0) if bos is None else bos

    @property
    def max_length(self) -> int:
        """The most tokens that the model reads at a time."""
        model = generative_model(self._model)
        decoder = model.decoder
        return decoder.most_tokens or max(decoder.max_positions, *model.lengths.values())

    @property
    def tokenizer_name(self) -> str:
        return self._model.sources.pretrained or str(self._model.sources.checkpoints.path)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        vocabulary = self._model.encoder.tokenizer
        (ids,) = vocabulary.encode([string])
        if add_special_tokens is False:
            return ids
        suffix = vocabulary.suffix if self.backend == "seq2seq" or vocabulary.ends_prompts else ()
        return [*vocabulary.prefix, *vocabulary.without_prefix(ids), *suffix]

    def apply_chat_template(
        self, chat_history: list[Any], add_generation_prompt: bool = True
    ) -> str:
        """Without the generation prompt, the last message is left open."""
        text = chat.prompt_text(Conversation(chat_history), self._model.encoder.tokenizer)
        last = chat_history[-1]["content"].strip()
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

        def windows(text: str) -> list[Any]:
            ids, first = self.tok_encode(text), self.prefix_token_id
            pairs = get_rolling_token_windows(ids, first, self.max_length, context_len=1)
            return [(None, *make_disjoint_window(pair)) for pair in pairs]

        by_text = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([x for own in by_text for x in own]))
        return [sum(score for score, _ in itertools.islice(scores, len(own))) for own in by_text]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        from lm_eval.models.utils import normalize_gen_kwargs

        by_decoding: dict[Decoding, dict[int, Request]] = {}
        for index, (context, given) in enumerate(request.args for request in requests):
            options = dict(normalize_gen_kwargs(given))
            request = self._request(context, options.pop("max_gen_toks"), options.pop("until"))
            by_decoding.setdefault(_decoding(options), {})[index] = request

        texts = [""] * len(requests)
        with self._scope():
            check_cached_decoding(self._model, self.variables)
            for decoding, own in by_decoding.items():
                engine, call = Engine(self._model, decoding), next(self._calls)
                written = engine.generate(self.variables, list(own.values()), call)
                for index, (x,) in zip(own, with_progress(written, len(own), "texts"), strict=True):
                    texts[index] = engine.stops.text_of(x)
        return texts

    def _request(self, context: str, max_tokens: int, until: Sequence[str | None]) -> Request:
        room = self.max_length - (max_tokens if self.backend == "causal" else 0)
        if room < 1:
            raise UserError(
                f"a task writes {max_tokens} tokens, and the model has {self.max_length} positions"
            )
        prompt = {"inputs": self.tok_encode(context)[-room:] or [self.prefix_token_id]}
        ids = generative_model(self._model).prefill_ids(prompt)
        return Request(ids, max_tokens, list(filter(None, until)))

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, Ids, Ids]], **_: Any
    ) -> list[tuple[float, bool]]:
        """A long context loses its start. A row is one longer than what is read of it."""
        most, examples = self.max_length, []
        for _, context, targets in requests:
            if len(targets) > most:
                raise UserError(
                    f"a task's answer has {len(targets)} tokens; the model reads {most}"
                )
            room = most + 1 - len(targets) if self.backend == "causal" else most
            examples.append({"inputs": context[-room:], "targets": targets})
        if not examples:
            return []
        features = {}
        for name, x in token_features(generative_model(self._model).features()).items():
            size = round_up(most + 1, self._model.shortest_length(x.length, 1))
            features[name] = dataclasses.replace(x, length=Dimension(x.length.name, size))
        with self._scope():
            rows = Scorer(self._model, examples, features)(self.variables)
            return [(row["score"], row["is_greedy"]) for row in rows]


def generative_model(loaded: LoadedModel) -> GenerativeModel:
    if not isinstance(model := loaded.definition.model, GenerativeModel):
        raise UserError(
            f"lm-eval's tasks need a model that writes text, not {type(model).__name__}"
        )
    return model


def _decoding(options: dict[str, Any]) -> Decoding:
    """From the rest of a task's `generation_kwargs`."""
    sampling = {name: options.pop(name, None) for name in ("temperature", "top_k", "top_p")}
    samples, beams = options.pop("do_sample"), options.pop("num_beams", 1)
    if options:
        raise UserError(f"a task's generation_kwargs has {min(options)}, which meshtrain lacks")
    given = {name: value for name, value in sampling.items() if value and value > 0}
    given.setdefault("temperature", 1.0)
    return Decoding(beam_size=beams, **given if samples else {})
