"""Finds the fields of a `config.json` that its family never reads, and that might matter."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from meshtrain.pretrained.family import Config, Family

# Fields that change nothing in what a model computes, in any family.
_HARMLESS = re.compile(
    r"""
      _.* | .*version | architectures | model_type | (torch_)?dtype | tokenizer_class
    | unsloth.* | transformers\.js_config | finetuning_task | problem_type | n_positions
    | .*_token_(ids?|index) | id2label | label2id | num_labels
    # For training, where the run's own settings hold.
    | .*dropout.* | .*_pdrop | initializer_(range|factor) | gradient_checkpointing
    # For transformers' own code.
    | use_cache | cache_implementation | attn_implementation | output_.* | return_dict.*
    | is_encoder_decoder | chunk_size_feed_forward | tie_weights_ | torchscript
    # For generation, which older versions kept here.
    | task_specific_params | prefix | (max|min)_length | do_sample | temperature | top_[kp]
    | typical_p | num_beam.* | num_return_sequences | early_stopping | .*_penalty
    | .*ngram_size | (begin_)?suppress_tokens | bad_words_ids
    """,
    re.VERBOSE,
)


def unknown_fields(family: Family, config: Config) -> list[str]:
    """Their names. One that is null, false, zero or empty is taken to be off, and is left out."""
    watched = _Watched(config)
    family.settings(watched)
    known = watched.keys_read | set(family.ignored)
    return [x for x in config if config[x] and x not in known and not _HARMLESS.fullmatch(x)]


class _Watched(Mapping[str, Any]):
    """A config that notes which keys are asked for."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.keys_read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.keys_read.add(key)
        return self._config[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._config)

    def __len__(self) -> int:
        return len(self._config)
