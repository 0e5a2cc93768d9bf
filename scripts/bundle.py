"""Pack what `scripts/node.py` needs on a machine with no network: `python scripts/bundle.py OUT`.

The bundle is a zip of `bundle.json`, `packages/` (unpacked wheels) and `hub/` (a Hugging Face
cache whose models are cut to the layers in use, at 16 bits).
"""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal
from zipfile import ZIP_DEFLATED, ZipFile

import tyro
from huggingface_hub import hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from safetensors.torch import load_file, save

from miralib.codec import CodecConfig, resnet
from miralib.errors import MiraError
from miralib.experiments.paper import define
from miralib.files import atomic
from miralib.recipes import load_recipe
from miralib.recipes.recipe import changed_recipe

FORMAT_VERSION = 1
CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
# All that training imports, apart from torch, transformers, numba and what those depend on.
PACKAGES = (
    *("einops", "rocketsim", "json5"),
    *("loky", "cloudpickle", "psutil"),
    *("pydantic", "pydantic_core", "annotated-types", "typing-inspection", "typing_extensions"),
    *("tyro", "typeguard", "docstring_parser"),
)
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux2014")  # torch itself needs the first
Files = Iterator[tuple[str, bytes]]


def packages(python: str, machine: str) -> Files:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        command += [f"--platform={name}_{machine}" for name in PLATFORMS]
        command += [f"--python-version={python}", f"--constraint={CONSTRAINTS}", f"--dest={folder}"]
        pip = subprocess.run([*command, *PACKAGES], capture_output=True, text=True)
        if pip.returncode:
            raise MiraError(f"Cannot get wheels for Python {python} on {machine}:\n{pip.stderr}")
        for path in sorted(Path(folder).iterdir()):
            with ZipFile(path) as wheel:
                for member in wheel.infolist():
                    if not member.is_dir():
                        yield f"packages/{member.filename}", wheel.read(member)


def model(name: str, keep: Callable[[str], bool], config: dict | None = None) -> Files:
    """The cache's entry for a model, with the weights that `keep` picks by name."""
    path = Path(hf_hub_download(name, "model.safetensors"))
    weights = {key: value for key, value in load_file(path).items() if keep(key)}
    weights = {key: x.half() if x.is_floating_point() else x for key, x in weights.items()}
    entry, commit = f"hub/{repo_folder_name(repo_id=name, repo_type='model')}", path.parent.name
    yield f"{entry}/refs/main", commit.encode()
    yield f"{entry}/snapshots/{commit}/{path.name}", save(weights, {"format": "pt"})
    if config:
        yield f"{entry}/snapshots/{commit}/config.json", json.dumps(config).encode()


def extractors(codecs: Sequence[CodecConfig]) -> Iterator[Files]:
    """Each one that they read, as far as the deepest block that is read."""
    for name in dict.fromkeys(cfg.extractor for cfg in codecs):
        yield extractor(name, max(max(cfg.blocks) for cfg in codecs if cfg.extractor == name))


def extractor(name: str, deepest: int) -> Files:
    if Path(name).is_dir():
        raise MiraError(f"The extractor {name!r} is a folder. A bundle takes hub models.")
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
    layers = config["num_hidden_layers"] = min(config["num_hidden_layers"], max(deepest, 1))

    def used(key: str) -> bool:
        layer = re.search(r"\blayer\.(\d+)\.", key)
        return not layer or int(layer[1]) < layers

    return model(name, used, config)


def main(
    out: Path,
    /,
    python: str = "3.12",
    machine: Literal["x86_64", "aarch64"] = "x86_64",
    scale: Literal["smoke", "cpu", "gpu", "shipped"] = "gpu",
    recipe: Path | None = None,
    experiments: tuple[str, ...] = (),
) -> None:
    """Write the bundle.

    Args:
        out: A new .zip file.
        python: The version of Python on the node, which must run Linux.
        machine: The node's processor.
        scale: The recipe that says which blocks of which extractor are used.
        recipe: A JSON file of settings that replace the scale's.
        experiments: Also hold the extractors that the arms of these experiments read.
    """
    if out.exists():
        raise MiraError(f"{out} exists already. Delete it, or choose another name.")
    if not re.fullmatch(r"3\.\d+", python):
        raise MiraError(f"--python takes a version such as 3.12, not {python!r}.")
    settings, trunk = load_recipe(scale, recipe), resnet.ResNetTrunk().state_dict()
    if any(stage.loss.perceptual == "lpips" for stage in settings.codec_stages.values()):
        raise MiraError("A bundle cannot hold LPIPS. Set each loss.perceptual to resnet18.")
    codecs = [settings.codec] + [
        changed_recipe(experiment.baseline, arm.recipe or {}).codec
        for experiment in map(define, experiments)
        for arm in experiment.arms.values()
    ]
    about = {"format_version": FORMAT_VERSION, "python": python, "machine": machine}
    with atomic(out) as partial, ZipFile(partial, "w", ZIP_DEFLATED) as bundle:
        bundle.writestr("bundle.json", json.dumps(about))
        parts = *extractors(codecs), model(resnet.NAME, trunk.__contains__)
        for files in (*parts, packages(python, machine)):
            for name, content in files:
                bundle.writestr(name, content)
    print(f"Wrote {out}: {out.stat().st_size / 1e6:.1f} MB, for Python {python} on {machine}")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (MiraError, OSError) as error:
        sys.exit(f"bundle: {error}")
