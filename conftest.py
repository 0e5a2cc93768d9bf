"""What the tests do on a machine with no GPU, or with no Chromium."""

import os
import shutil

import pytest
import torch

# Tests compare with tensors on the CPU. Those of the GPU's code ask for "cuda" by name.
os.environ["MIRALIB_DEVICE"] = "cpu"
if not torch.cuda.is_available():  # Triton reads this once, when it is first imported
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Browser tests are skipped where Chromium is absent, except in CI, which must run them."""
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        reason = "needs `chromium` on PATH (Debian: apt-get install chromium)"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
