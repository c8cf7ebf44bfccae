import json

import pytest
import tokenizers
from etils import epath

from meshtrain import UserError
from meshtrain.data import FillMask
from meshtrain.data.text.documents import Pair
from meshtrain.data.text.tokenizer_files import load_vocabulary
from meshtrain.data.text.vocabulary import train_sentencepiece, trained_token_ids
from tests.helpers import sentences


def test_a_trained_vocabulary_has_the_promised_ids_and_is_the_same_every_time():
    vocabulary = train_sentencepiece(sentences(50), 300)
    assert vocabulary.token_ids == trained_token_ids(300)
    assert vocabulary.model == train_sentencepiece(sentences(50), 300).model


def test_a_large_vocabulary_spells_any_text():
    vocabulary, text = train_sentencepiece(sentences(50), 2048), "naïve  猫\n\tcat"
    assert vocabulary.decode(vocabulary.encode([text])[0]) == text


def test_a_size_too_small_for_the_alphabet_is_refused():
    with pytest.raises(UserError, match="raise VOCAB_SIZE"):
        train_sentencepiece(sentences(50), 10)


def test_a_mask_in_a_prompt_takes_the_place_of_exactly_one_word():
    vocabulary = train_sentencepiece([f"{text}." for text in sentences(500)], 100)
    whole = vocabulary.frame(vocabulary.encode(["cat sat near tree."])[0])
    masked = FillMask().prompt(Pair("[MASK] sat near [MASK]."), vocabulary)["targets"]
    hidden = [vocabulary.decode([a]) for a, b in zip(whole, masked, strict=True) if a != b]
    assert hidden == ["cat", "tree"]


def test_an_adapters_template_wins_over_its_bases_wherever_each_is_kept(tmp_path):
    base, adapter = epath.Path(tmp_path / "base"), epath.Path(tmp_path / "adapter")
    for folder in base, adapter:
        folder.mkdir()
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0}, "</s>"))
        tokenizer.save(str(folder / "tokenizer.json"))
    (base / "chat_template.jinja").write_text("the base's")
    for config, expected in [({}, "the base's"), ({"chat_template": "its own"}, "its own")]:
        (adapter / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "</s>"}))
        assert load_vocabulary(adapter, base=base).chat_templates == {"default": expected}
