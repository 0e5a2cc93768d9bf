"""A build hook: it puts the chapters, manual and samples in the wheel, for `files.bundled`."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLED = {"notebooks": "*", "data_samples": "*", "docs": "*.md", "solutions": "*.py"}


class Bundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # it reads the checkout, and a copy would go stale
            return
        for name, pattern in BUNDLED.items():
            if not Path(self.root, name).is_dir():
                raise FileNotFoundError(f"The wheel needs the folder {name}, which is missing.")
            for path in Path(self.root, name).rglob(pattern):
                inside = path.relative_to(self.root)
                # Forced files bypass .gitignore, and JupyterLab leaves checkpoints here.
                litter = any(part.startswith((".", "__pycache__")) for part in inside.parts)
                if path.is_file() and not litter:
                    build_data["force_include"][str(path)] = f"miralib/_bundled/{inside.as_posix()}"
