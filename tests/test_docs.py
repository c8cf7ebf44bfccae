"""Runs the manual's examples as they are written."""

import pathlib
import re
import shlex

import pytest

from tests import settings_page
from tests.helpers import make_experiment, metrics, write_lines

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_commands(cli, block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line)[1:]
        devices = [int(word.partition("=")[2]) for word in words if "cpu_devices" in word]
        cli(*words, devices=max(devices, default=1))


@pytest.mark.slow
def test_a_model_and_a_task_in_one_file(cli):
    for name, language in (("stripes.py", "python"), ("stripes.gin", "gin")):
        pathlib.Path(name).write_text(blocks("writing_a_model.md", language)[0])
    run_commands(cli, blocks("writing_a_model.md", "sh")[0])
    assert metrics("runs/stripes", "eval")[-1]["accuracy"] > 0.9


@pytest.mark.parametrize("page", ["writing_a_model.md", "planning.md", "layouts.md"])
def test_the_library_examples(page):
    examples = [code for code in blocks(page, "python") if "gin.register" not in code]
    assert examples
    for code in examples:
        exec(code, {})


@pytest.mark.slow
def test_training_and_loading_from_python(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python.md", "python")[0], {})
    assert "(1, 3, 1024)" in capsys.readouterr().out


def test_the_gin_examples(tmp_path):
    def experiment(config, page):
        return make_experiment(config, write_lines(tmp_path / "example.gin", blocks(page, "gin")))

    assert experiment("configs/toy.gin", "planning.md").chips[0].name == "a10"
    assert len(experiment("configs/moe.gin", "models.md").model.transformer.experts.groups) == 2
    assert (
        experiment("configs/wide_deep.gin", "layouts.md").parallelism.submeshes[0].name == "table"
    )
    assert experiment("configs/mnist.gin", "configuration.md").update.other_optimizers


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https://)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_every_macro_and_flag_is_in_the_manual():
    manual = "".join((ROOT / "docs" / x).read_text() for x in ("configuration.md", "settings.md"))
    gin_files = "".join(path.read_text() for path in ROOT.glob("gin/**/*.gin"))
    names = set(re.findall(r"^([A-Z][A-Z0-9_]+) =", gin_files, re.MULTILINE))
    names |= set(re.findall(r'"(--[a-z_]+)"', (ROOT / "meshtrain/cli/flags.py").read_text()))
    assert not [name for name in names if not re.search(rf"`{name}\b", manual)]


def test_every_setting_has_its_default_and_its_meaning():
    assert settings_page.PAGE.read_text().partition(settings_page.MARK)[2] == settings_page.tables()
