"""The build hook that puts the chapters and samples in the wheel, for `miralib.files.bundled`."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLED = ("notebooks", "data_samples")


class Bundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # it reads the checkout, and a copy would go stale
            return
        for name in BUNDLED:
            build_data["force_include"][str(Path(self.root, name))] = f"miralib/_bundled/{name}"
