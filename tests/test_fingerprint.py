"""The hash of live code: what it sees, and what it is blind to."""

import os
import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from tqdm import notebook

from miralib.fingerprint import Survey, fingerprint
from miralib.layers import stack
from miralib.training import train
from miralib.world import flow, objective

CELL = """
import torch
from miralib.layers.stack import Block
WEIGHT, unread = 2.0, 1

def helper(x, power=2):
    return x**power

def scaled(by):
    return lambda x: by * x

double, triple = scaled(2), scaled(3)
table = torch.ones(3)

class Mine(Block):
    gain = 1

    def forward(self, x, c, context):
        try:
            y = double(x) + triple(table.unread)
        except KeyError:
            y = 0
        return WEIGHT * helper(y) if x in {"a", "b"} else None
"""


def of_cell(source, name="<cell 1>"):
    space = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), space)
    return fingerprint(space["Mine"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2.0, 1", "2.5, 1"),
        ("x**power", "-(x**power)"),
        ("power=2", "power=3"),
        ("scaled(2), scaled(3)", "scaled(3), scaled(2)"),
        ("ones", "zeros"),
        ("gain = 1", "gain = 2"),
        ("(Block)", "(torch.nn.Module)"),
        ("KeyError", "ValueError"),
        ('"b"', '"c"'),
    ],
)
def test_it_sees_all_that_a_cell_reads(old, new):
    assert of_cell(CELL) != of_cell(CELL.replace(old, new))


def test_it_is_blind_to_words_lines_cells_and_unread_globals():
    worded = CELL.replace("context):\n", 'context):\n        """Words."""\n        # More.\n\n')
    worded = worded.replace("    gain", '    """Words."""\n    gain').replace("2.0, 1", "2.0, 7")
    assert of_cell(CELL) == of_cell("\n\n" + worded, "<cell 9>")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (stack.SwiGLU, "forward", lambda self, x: 0 * x),
        (flow, "interpolate", lambda z0, z1, tau: z1),
        (objective.world_loss, "__code__", (lambda *_: 0).__code__),
        (sys.modules["miralib.world.transformer"], "NEAREST", 0.5),
        (F, "layer_norm", lambda x, shape: x),
        (torch.nn.Linear, "forward", lambda self, x: x),
    ],
)
def test_it_sees_a_patch_and_its_undoing(owner, name, value, monkeypatch):
    before = fingerprint(train)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        assert fingerprint(train) != before
    assert fingerprint(train) == before


def test_it_sees_partials_weights_and_hooks():
    assert fingerprint(partial(flow.linear_quadratic, 2)) != fingerprint(
        partial(flow.linear_quadratic, 3)
    )
    network = stack.SwiGLU(4, 8)
    before = fingerprint(network)
    with network.up.register_forward_hook(lambda module, x, y: 0 * y):
        assert fingerprint(network) != before
    assert fingerprint(network) == before
    network.up.weight.data[0, 0] += 1e-6
    assert fingerprint(network) != before


def test_a_notebooks_progress_bar_changes_nothing(monkeypatch):
    before = fingerprint(train)
    monkeypatch.setattr("miralib.training.loop.tqdm", notebook.tqdm)
    assert fingerprint(train) == before


def test_what_is_left_out_is_not_followed():
    name = "miralib.layers.stack.SwiGLU"
    assert name in Survey([stack.Stack]).hashes
    assert name not in Survey([stack.Stack], without=[stack.Block]).hashes


def test_an_operator_counts_by_its_name_whatever_a_compiler_registers_with_it(monkeypatch):
    product = torch.ops.aten.mm.default
    before = fingerprint([product])
    monkeypatch.setitem(product.py_kernels, torch._C.DispatchKey.Meta, torch.add)
    assert fingerprint([product]) == before != fingerprint([torch.ops.aten.addmm.default])


def test_another_process_finds_the_same_though_this_one_has_compiled_kernels():
    cfg = stack.StackConfig(width=128, layers=1, heads=4, kv_heads=2, window=4)
    stack.Stack(cfg, 1, (4, 7), 10, False)(torch.randn(4, 4, 1, 28, 128)).sum().backward()
    script = "from miralib.training import train; from miralib.fingerprint import fingerprint as f;"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    other = subprocess.check_output(
        [sys.executable, "-c", script + "print(f(train))"], text=True, env=environment
    )
    assert other.strip() == fingerprint(train)


@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
def test_a_wheel_in_any_folder_is_a_library_and_a_module_beside_it_is_followed(
    file, tmp_path, monkeypatch
):
    """As `pip install --target` and `scripts/node.py` leave it."""
    installed, own = (f"{kind}_{len(file)}" for kind in ("installed", "own"))
    for name in (installed, own):
        (path := tmp_path / file.format(name)).parent.mkdir(exist_ok=True)
        path.write_text("STATE = []\n\ndef count():\n    return len(STATE)\n")
    (info := tmp_path / "wheel-1.0.dist-info").mkdir()
    (info / "RECORD").write_text(f"{file.format(installed)},,\n{info.name}/RECORD,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name, followed in ((installed, False), (own, True)):
        before = fingerprint((module := import_module(name)).count)
        module.STATE.append(1)
        assert (fingerprint(module.count) != before) == followed
