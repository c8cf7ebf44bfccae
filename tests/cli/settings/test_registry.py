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


def test_every_released_spelling_of_a_name_still_finds_it():
    for released in pathlib.Path(__file__).with_name("released_selectors.txt").read_text().split():
        parts = released.split(".")
        for start in range(len(parts)):
            found = registry.full_selector(".".join(parts[start:]), from_user=False)
            assert found == registry.our_selector(parts[-1])
    assert make_experiment("configs/toy.gin", **{"step.Update.clip_norm": 2}).update.clip_norm == 2
    with pytest.raises(UserError, match="nothing is registered"):
        registry.full_selector("tep.Update", from_user=True)
