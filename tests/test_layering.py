"""Imports point down, and the core knows no game and no guide. See docs/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest

from miralib.files import PACKAGE

# From the bottom. A module may import from its own layer, and from those before it.
LAYERS = {
    "tools": "config device errors files fingerprint formats hub keys labels names "
    "locks markdown patches ranks store",
    "data and games": "data disk_cache game action_noise arena bodies table",
    "core": "kernels layers codec world stream model training limits",
    "extensions": "guide loading recipes extras memory intentions reward generalisation metrics",
    "uses": "experiments bench study envs agents play assignments",
    "front": "book commands cli classroom lab reader_copy __init__ __main__",
}
HEIGHT = {name: n for n, names in enumerate(LAYERS.values()) for name in names.split()}
CORE, GAMES = LAYERS["core"].split(), ["arena", "bodies", "table"]
# The documented `miralib.training.train` and `load_recipe` are handed on when first used.
UPWARD = {("training/__init__.py", "recipes")}

FOREIGN = re.compile(r"guide|sketch|belief|camera|bod(y|ies)|arena|rocketsim", re.IGNORECASE)
# Names that stored files and the docs have. The core gives each a meaning that needs no guide.
DOCUMENTED = {
    "model.py": {"guide"},  # `Model.guide`: any conditioner
    "stream/stream.py": {"guide"},  # in the error of `Stream.state`
    "stream/sampling.py": {"guided_noise"},
    "world/objective.py": {"guided", "guided_noise"},
    "training/run.py": {"guided"},
    "training/world.py": {"guided"},
}
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}


def part(file):
    return file.split("/")[0].removesuffix(".py")


def imported(source):
    """The parts of the package that `source` imports: at the top, in a function, or by name."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [x.value for x in node.args if isinstance(x, ast.Constant)]
    found = {(name + ".").split(".")[1] for name in names if name.split(".")[0] == "miralib"}
    public = {"load": "loading", "open_dataset": "data", "MiraError": "errors", "KEYS": "keys"}
    if {f"miralib.training.{name}" for name in ("Recipe", "load_recipe", "train")} & {*names}:
        found.add("recipes")
    # The bare package is imported for its `load`.
    return {public.get(name, name or "loading") for name in found}


@pytest.mark.parametrize(
    "source",
    [
        "import miralib.recipes.run",
        "def f():\n    from miralib import recipes",
        "from miralib.training import train",
        "importlib.import_module('miralib.recipes')",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert "recipes" in imported(source)


def test_every_part_has_a_layer():
    assert {part(file) for file in SOURCES} == set(HEIGHT)


def test_imports_point_down():
    edges = {(file, name) for file, source in SOURCES.items() for name in imported(source)}
    assert {(file, name) for file, name in edges if HEIGHT[name] > HEIGHT[part(file)]} == UPWARD
    assert not {(file, name) for file, name in edges if part(file) in CORE and name in GAMES}


def test_the_core_has_no_word_for_a_game_or_a_guide():
    found = {
        file: {word for word in re.findall(r"\w+", source) if FOREIGN.search(word)}
        - {"everybody", "nobody"}
        for file, source in SOURCES.items()
        if part(file) in CORE
    }
    assert {file: words for file, words in found.items() if words} == DOCUMENTED


def test_the_core_loads_neither_a_game_nor_a_guide():
    script = "import sys, miralib.training.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("miralib.")}
    assert "model" in parts
    assert not {name for name in parts if name in GAMES or HEIGHT[name] > HEIGHT["model"]}
