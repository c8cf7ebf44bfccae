"""An export holds every field and variable of the model, or is refused."""

import dataclasses
import json

import pytest

import meshtrain as mt
from meshtrain.data.text.vocabulary import Numerals
from meshtrain.models import Transformer
from meshtrain.pretrained.matching import matching_family
from meshtrain.pretrained.writing import Export
from tests.helpers import TINY, make_experiment

VOCAB_SIZE = 20


@dataclasses.dataclass(frozen=True)
class Capped(Transformer):
    logit_cap: float | None = None
    capped_layers: tuple[int, ...] = (0,)
    layer_caps: dict[int, float] = dataclasses.field(default_factory=dict)
    noise: float = mt.adjustable(0.0)


@dataclasses.dataclass(frozen=True)
class AlwaysCapped(Capped):
    logit_cap: float | None = 30.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoDefault(Transformer):
    logit_cap: float


def model_of(*gin_files, **settings):
    return make_experiment(*gin_files, **settings).model


def as_subclass(part, subclass, **changes):
    fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    return subclass(**fields | changes)


def with_transformer(model, subclass, **changes):
    return dataclasses.replace(
        model, transformer=as_subclass(model.transformer, subclass, **changes)
    )


def export(model, folder, further_variable=None):
    with mt.Graph() as graph:
        model.loss(mt.Batch(model.features(), 1, False, Numerals(VOCAB_SIZE).token_ids))
        if further_variable:
            mt.get_variable(further_variable, "d_model:4")
    exported = Export(model, graph.all_variables, Numerals(VOCAB_SIZE), VOCAB_SIZE)
    exported.write_description(folder)
    return exported.architecture


@pytest.fixture(scope="module")
def llama():
    return model_of("configs/lm.gin", **TINY)


def test_a_further_field_exports_at_its_default(llama, tmp_path):
    model = with_transformer(llama, Capped, capped_layers=[0], noise=0.1)
    assert export(model, tmp_path) == "LlamaForCausalLM"
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "llama"


@pytest.mark.parametrize(
    ("subclass", "changes", "need"),
    [
        (Capped, {"logit_cap": 30.0}, "logit_cap = None, not 30.0"),
        (Capped, {"capped_layers": [1]}, "capped_layers = (0,), not [1]"),
        (Capped, {"layer_caps": {0: 5.0}}, "layer_caps = {}, not {0: 5.0}"),
        (AlwaysCapped, {}, "logit_cap = None, not 30.0"),
        (NoDefault, {"logit_cap": 30.0}, "a model with no logit_cap"),
    ],
)
def test_a_further_field_is_refused_by_name(llama, tmp_path, subclass, changes, need):
    with pytest.raises(mt.UserError) as refusal:
        export(with_transformer(llama, subclass, **changes), tmp_path / "out")
    assert str(refusal.value).endswith(f"The nearest is llama needs {need}.")
    assert not (tmp_path / "out").exists()


def test_a_further_field_of_the_model_is_refused(llama):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class LanguageModel(type(llama)):
        logit_scale: float = 1.0

    with pytest.raises(mt.UserError, match=r"llama needs logit_scale = 1\.0, not 2\.0"):
        matching_family(as_subclass(llama, LanguageModel, logit_scale=2.0), VOCAB_SIZE)


@pytest.mark.parametrize("name", ["decoder/gate", "decoder/norm/bias"])
def test_a_variable_with_no_tensor_is_refused(llama, tmp_path, name):
    with pytest.raises(mt.UserError, match=f"llama, which has no tensor for {name}"):
        export(llama, tmp_path / "out", further_variable=name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "gin_files"),
    [
        ("bert", ["configs/bert.gin", "models/bert/base.gin"]),
        ("bert", ["configs/bert_classifier.gin", "models/bert/base.gin"]),
        ("t5", ["configs/t5.gin"]),
        ("gpt2", ["configs/lm.gin", "models/lm/gpt2.gin"]),
        ("gpt_neo", ["configs/lm.gin", "models/lm/gpt_neo_125m.gin"]),
        ("llama", ["configs/lm.gin"]),
    ],
)
def test_the_settings_of_other_kinds_of_positions_do_not_matter(family, gin_files):
    unusual = {
        "max_positions": 77,
        "rotary_base": 500.0,
        "relative_buckets": 8,
        "relative_max_distance": 20,
    }
    model = with_transformer(model_of(*gin_files), Transformer, **unusual)
    assert matching_family(model, VOCAB_SIZE)[0].model_type == family
