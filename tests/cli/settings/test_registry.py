"""Every use of gin's private registry, against gin's public interface."""

import pathlib

import gin
import pytest

from meshtrain import UserError
from meshtrain.cli.settings import registry
from meshtrain.training.step.update import Update
from tests.helpers import make_experiment


def test_selectors_are_completed_and_shortened_as_gin_reads_them():
    full = registry.our_selector("Update")
    assert full in registry.selectors()
    assert registry.shortest_selector(full) == "Update"
    assert registry.configurable(full) is Update
    assert isinstance(gin.get_configurable(full)(optimizer=None), Update)


def test_constants_are_known():
    gin.constant("registry_test.ANSWER", 42)
    assert registry.is_constant("ANSWER")
    assert not registry.is_constant("QUESTION")


def test_a_saved_config_may_spell_a_class_with_its_former_module(cli):
    cli("--gin_file=configs/toy.gin", "--model_dir=run", TRAIN_STEPS=1, CLIP_NORM=2)
    config = pathlib.Path("run/config.gin")
    config.write_text(config.read_text().replace("\nUpdate.", "\ntraining.step.Update."))
    assert "training.step.Update.clip_norm" in config.read_text()
    assert "Trained to step 2" in cli("--model_dir=run", TRAIN_STEPS=2).err
    with pytest.raises(UserError, match="nothing is registered"):
        make_experiment("configs/toy.gin", **{"training.step.Update.clip_norm": 2})
