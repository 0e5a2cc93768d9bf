"""A chapter's start, and the script that pairs, runs and builds the chapters."""

import importlib.util
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import papermill
import pytest
import torch

from miralib.book import begin, chapter, media
from miralib.book.downloads import BY_CHAPTER
from miralib.book.history import around_warm_start, world_stages
from miralib.errors import MiraError
from miralib.formats import RECIPE
from miralib.store import write_json

ROOT = Path(__file__).parents[1]
PARAMETERS = 'scale = "cpu"  # a comment\ndevice = "auto"\nsteps: int = 4\nrate = 0.5\nmodel = None'
CHAPTER = f"""# %% [markdown]
# # A toy

# %% tags=["parameters"]
{PARAMETERS}

# %%
from miralib.book import begin

chapter = begin("01_toy", scale, device, minutes={{"smoke": 0.1}})

# %%
print(6 * 7)
"""
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="MyST needs Node.js")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MIRALIB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def book(tmp_path, monkeypatch):
    """scripts/book.py, at work on a book of one chapter."""
    spec = importlib.util.spec_from_file_location("book_script", ROOT / "scripts/book.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ROOT = root = tmp_path / "book"
    shutil.copytree(ROOT / "scripts/stub_theme", root / "scripts/stub_theme")
    shutil.copy(ROOT / "scripts/site.css", root / "scripts")
    later_parts = re.compile(r"    - title: .*\n.*\n.*notebooks/\{.*\n")  # which would be empty
    (root / "myst.yml").write_text(later_parts.sub("", (ROOT / "myst.yml").read_text()))
    for name, text in [
        ("README.md", "# Front\n\n[Toy](notebooks/01_toy.ipynb), [manual](docs/manual.md)\n"),
        ("docs/manual.md", "# Manual\n"),
        ("notebooks/01_toy.py", CHAPTER),
    ]:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    shutil.copy(ROOT / "notebooks/jupytext.toml", root / "notebooks")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return module


def shell_with(names):
    return SimpleNamespace(user_ns=names, custom_exceptions=(MiraError,))


def inject(monkeypatch, line):
    cells = ["", PARAMETERS, f"# Parameters\n{line}\n", "begin(...)"]
    monkeypatch.setattr(chapter, "get_ipython", lambda: shell_with({"In": cells}))


def test_a_rerun_that_is_no_bool_is_refused_outside_papermill_too(monkeypatch):
    shell = shell_with({"In": ['rerun = "False"'], "rerun": "False"})
    monkeypatch.setattr(chapter, "get_ipython", lambda: shell)
    with pytest.raises(MiraError, match="True or False, not 'False'"):
        begin("01_toy", "cpu", "cpu", minutes={})


@pytest.mark.parametrize(
    ("scale", "time"),
    [("smoke", "about 15 s"), ("cpu", "about 4 min"), ("paper", "not measured at this scale")],
)
def test_begin_says_what_will_run_and_gives_a_folder(scale, time, home, capsys):
    run = begin("02_game", scale, "cpu", minutes={"smoke": 0.25, "cpu": 4})
    assert capsys.readouterr().out == f"Device: cpu. Scale: {scale}. Run time: {time}.\n"
    assert (run.scale, run.device) == (scale, torch.device("cpu"))
    assert run.folder == home / "chapters/02_game" / scale
    assert run.folder.is_dir()


def test_a_chapter_says_what_it_has_yet_to_download(offline, tmp_path, capsys):
    begin("27_intentions", "cpu", "cpu", minutes={})
    assert re.search(r"dinov2-small \(88 MB\), .*MiniLM", capsys.readouterr().out)
    cached = tmp_path / "hub/models--facebook--dinov2-small"
    for name, text in {"refs/main": "abc", "snapshots/abc/model.safetensors": ""}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    begin("27_intentions", "cpu", "cpu", minutes={})
    assert "dinov2" not in (said := capsys.readouterr().out) and "MiniLM" in said
    assert {*BY_CHAPTER} <= {path.stem for path in ROOT.glob("notebooks/*.py")}


def test_the_buttons_of_a_remote_play_each_time_and_enter_presses_the_first():
    frames = np.arange(2 * 4 * 4 * 3, dtype=np.uint8).reshape(2, 4, 4, 3)
    media.remote("test", frames[0], {"Fly": lambda text: frames}, "spin", remark=str.upper)
    controls, screen, notice = media._shown["test"][0].children
    words, button = controls.children
    shown = []
    screen.observe(lambda change: shown.append(bytes(change.new)), "value")
    button.click()
    button.click()
    words._handle_custom_msg({"event": "submit"}, [])
    assert shown.count(media._png(*frames)) == 3 and notice.value == "SPIN"


@pytest.mark.parametrize(
    ("scale", "device", "word"), [("smok", "cpu", "smok"), ("cpu", "cdua", "cdua")]
)
def test_a_misspelt_value_stops_the_chapter(scale, device, word, home):
    with pytest.raises(MiraError, match=word):
        begin("03_codec", scale, device, minutes={})
    assert not home.exists()


def test_a_home_that_is_a_file_is_explained(home):
    home.write_text("")
    with pytest.raises(MiraError, match="MIRALIB_HOME"):
        begin("03_codec", "cpu", "cpu", minutes={})


@pytest.mark.parametrize("line", ["steps = -8", "rate = 1", 'model = "mine"', 'scale = "gpu"'])
def test_a_fitting_parameter_is_taken(line, monkeypatch):
    inject(monkeypatch, line)
    assert begin("01_toy", "cpu", "cpu", minutes={}).folder.is_dir()


@pytest.mark.parametrize("line", ["step = 8", 'steps = "1O"', "steps = 1.5", "steps = True"])
def test_an_unfitting_parameter_is_named(line, monkeypatch):
    inject(monkeypatch, line)
    with pytest.raises(MiraError, match=repr(line.split()[0])):
        begin("01_toy", "cpu", "cpu", minutes={})


def test_a_misspelt_parameter_stops_papermill(book, tmp_path):
    book.sync()
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown parameter 'scael'"):
        papermill.execute_notebook(
            book.ROOT / "notebooks/01_toy.ipynb", tmp_path / "out.ipynb", {"scael": "smoke"}
        )


def test_sync_is_repeatable_and_reads_a_windows_script(book):
    notebook = book.ROOT / "notebooks/01_toy.ipynb"
    book.sync()
    first = notebook.read_bytes()
    notebook.unlink()
    notebook.with_suffix(".py").write_text(CHAPTER, encoding="utf-8-sig", newline="\r\n")
    book.sync()
    assert notebook.read_bytes() == first
    book.check()


def test_check_finds_drift_and_a_readers_run_and_sync_mends_them(book):
    path = book.ROOT / "notebooks/01_toy.ipynb"
    with pytest.raises(MiraError, match="missing"):
        book.check()
    book.sync()
    path.with_suffix(".py").write_text(CHAPTER.replace("6 * 7", "6 * 9"))
    with pytest.raises(MiraError, match="differs"):
        book.check()
    book.sync()
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[-1].outputs = [nbformat.v4.new_output("stream", text="54")]
    notebook.cells[-1].execution_count = 3
    nbformat.write(notebook, path)
    with pytest.raises(MiraError, match="outputs of your run"):
        book.check()
    book.sync()
    book.check()
    assert "54" not in path.read_text()
    path.with_suffix(".py").write_text(CHAPTER.replace(' tags=["parameters"]', ""))
    with pytest.raises(MiraError, match="`parameters` cell"):
        book.check()


def test_stored_outputs_last_until_their_cell_changes_and_have_a_limit(book, monkeypatch):
    path = book.ROOT / "notebooks/01_toy.ipynb"
    book.sync()
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[-1].outputs = [nbformat.v4.new_output("stream", text="forty-two")]
    nbformat.write(notebook, path)
    for old, new, kept in [("A toy", "A game\n\n# %%\npass", True), ("6 * 7", "6 * 9", False)]:
        path.with_suffix(".py").write_text(CHAPTER.replace(old, new))
        os.utime(path, (1e9, 1e9))
        book.sync()
        book.check()
        assert ("forty-two" in path.read_text()) == kept
    monkeypatch.setattr(book, "MOST_BYTES", 100)
    with pytest.raises(MiraError, match="take more than"):
        book.check()


def test_sync_keeps_a_notebook_that_was_edited_last(book):
    path = book.ROOT / "notebooks/01_toy.ipynb"
    book.sync()
    path.write_text(path.read_text().replace("6 * 7", "'mine'"))
    os.utime(path.with_suffix(".py"), (1e9, 1e9))
    with pytest.raises(MiraError, match="edited after"):
        book.sync()
    assert "'mine'" in path.read_text()


def test_a_failed_chapter_fails_the_run_and_the_site(book):
    script = book.ROOT / "notebooks/01_toy.py"
    script.write_text(
        CHAPTER.replace("print(6 * 7)", "begin('01_toy', 'tiny', device, minutes={})")
    )
    with pytest.raises(MiraError, match="Failed: 01_toy"):
        book.run(scale="smoke")
    cells = book.nbformat.read(book.executed_path(script), 4).cells
    (error,) = (x for cell in cells for x in cell.get("outputs", ()) if x.output_type == "error")
    assert "Unknown scale" in error.traceback[-1] and "".join(error.traceback).count("\n") < 4
    with pytest.raises(MiraError, match="01_toy has not run"):
        book.site("stub")


@needs_node
def test_the_site_shows_outputs_and_fails_on_a_broken_link(book):
    with pytest.raises(MiraError, match="make sync"):
        book.build("smoke", "cpu", "stub")
    book.sync()
    book.site("stub")
    pages = [p.read_text() for p in (book.ROOT / "_build/book/_build/site/content").glob("*.json")]
    assert len(pages) == 3
    assert any("Device: cpu. Scale: smoke." in page for page in pages)
    assert sum('"src":"/live_model/index.html"' in page for page in pages) == 1
    (book.ROOT / "docs/manual.md").write_text("# Manual\n\n[gone](#nowhere)\n")
    with pytest.raises(MiraError, match="MyST warned"):
        book.site("stub")


def test_a_models_stages_are_read_from_its_recipe(tmp_path):
    assert world_stages(tmp_path) == {} and around_warm_start(tmp_path) == []
    views = {"first": 1, "second": 1, "tiled": 4, "last": 4}
    stages = [{"name": name, "players": count} for name, count in views.items()]
    (tmp_path / "recipe.json").write_text(json.dumps({"stages": stages}))
    assert world_stages(tmp_path / "model.json") == views
    assert around_warm_start(tmp_path) == ["second", "tiled"]
    write_json(tmp_path / "recipe.json", {"stages": stages}, RECIPE)  # as training does
    assert world_stages(tmp_path) == views
