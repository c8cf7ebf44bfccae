"""Writes the tables of docs/settings.md, from the gin files and the docstrings.

Usage: python -m tests.settings_page
"""

import inspect
import pathlib
import re

import meshtrain.cli.settings.config  # noqa: F401
from meshtrain.cli.settings import registry
from meshtrain.cli.settings.bindings import Key, Macro
from meshtrain.cli.settings.gin_reader import GinReader, shipped_folder

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "settings.md"
MARK = "<!-- `python -m tests.settings_page` writes all that follows. -->\n"
# The files whose values are the defaults. A config sets the macros that these leave out.
SHARED = ["base.gin", "tasks/pairs.gin", "models/transformer.gin", "models/decoding.gin"]
FIRST = ["Experiment", "Parallelism", "Update", "Optimizer", "Schedule", "Retention", "Data"]
FIRST += ["TextFiles", "Transformer", "Experts", "Decoding", "LanguageModel"]
NOT_SETTINGS = ("targets", "predictions", "find_model", "trains")  # meshtrain gives these.


def bindings_of(*files):
    reader = GinReader()
    for file in files:
        reader.read_file(str(shipped_folder() / file))
    return reader.bindings


def meaning(target, parameter):
    """The parameter's entry under `Args` or `Attributes`, in its docstring or a base class's."""
    for owner in getattr(target, "__mro__", [target]):
        text = inspect.cleandoc(owner.__doc__ or "")
        entry = rf"^    (?:\w+, )*{parameter}(?:, \w+)*: (.*(?:\n        .*)*)"
        if found := re.search(entry, text, re.MULTILINE):
            return re.sub(r" \([A-Z_]+\)", "", " ".join(found[1].split()))
    raise LookupError(f"the docstring of {target.__name__} does not describe {parameter}")


def rows(selector, shared, configs):
    """The name, the default and the meaning of each setting of one class or function."""
    target = registry.configurable(selector)
    for name, parameter in inspect.signature(target).parameters.items():
        if name in NOT_SETTINGS:
            continue
        key = Key(name, selector)
        source = next((x for x in [shared, *configs] if key in x), {})
        value = source[key].value if source else None
        if isinstance(value, Macro):
            setting = value.name
            default = (
                shown(source[Key(setting)].value) if Key(setting) in source else "by `--gin_file`"
            )
        else:
            setting = f"{target.__name__}.{name}"
            default = shown(value if key in shared else parameter.default)
        yield f"`{setting}`", default, meaning(target, name).replace("|", "\\|")


def shown(value):
    text = repr(value)
    if value is inspect.Parameter.empty or text == "%gin.REQUIRED":
        return "required"
    if text == "<factory>" or len(text) > 48:
        return "the config's"
    return f"`{text}`"


def tables():
    shared = bindings_of(*SHARED)
    folder = pathlib.Path(shipped_folder())
    configs = [bindings_of(x) for x in ["configs/lm.gin", *sorted(folder.glob("configs/*.gin"))]]
    selectors = {x.rpartition(".")[2]: x for x in registry.selectors() if registry.is_ours(x)}
    seen, text = set(), ""
    for name in [*FIRST, *sorted(selectors.keys() - set(FIRST), key=str.lower)]:
        # A macro that several classes read in the same sense is listed once.
        new = [x for x in rows(selectors[name], shared, configs) if x[:2] not in seen]
        seen.update(row[:2] for row in new)
        summary = inspect.getdoc(registry.configurable(selectors[name])).partition("\n")[0]
        text += f"\n## {name}\n\n{summary}\n"
        if new:
            text += "\n| Setting | Default | Meaning |\n|---|---|---|\n"
            text += "".join(f"| {' | '.join(row)} |\n" for row in new)
    return text


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
