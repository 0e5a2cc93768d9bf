"""Train on a machine with no network, which has only torch, transformers and numba.

    python scripts/node.py BUNDLE --out RUN

It unpacks a bundle from scripts/bundle.py into MIRALIB_HOME, and calls `miralib train --render`.
Arguments that are not listed here go to `miralib train`. Run it again to go on.
"""

# Until the bundle is on the path, only the standard library may be imported.
import argparse
import hashlib
import json
import os
import platform
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

sys.path[0] = str(Path(__file__).resolve().parents[1])  # the checkout, in place of this folder

from miralib.errors import MiraError  # noqa: E402
from miralib.files import home  # noqa: E402

FORMAT_VERSION = 1


def unpack(path: Path) -> Path:
    """The folder of a bundle's contents, which appears whole or not at all."""
    folder = home().absolute() / "bundles" / hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    try:
        with ZipFile(path) as bundle:
            check(json.loads(bundle.read("bundle.json")), path)
            if not folder.exists():
                folder.parent.mkdir(parents=True, exist_ok=True)
                with TemporaryDirectory(dir=folder.parent) as scratch:
                    bundle.extractall(whole := Path(scratch) / "whole")
                    whole.rename(folder)
    except (BadZipFile, KeyError, json.JSONDecodeError, ZlibError) as error:
        raise MiraError(f"{path} is damaged, or is not from scripts/bundle.py: {error}") from error
    except OSError:
        if not folder.exists():  # if it does, another process of this run was quicker
            raise
    return folder


def check(about: dict, path: Path) -> None:
    if about["format_version"] != FORMAT_VERSION:
        raise MiraError(f"{path} is from another version of scripts/bundle.py. Make it again.")
    python, machine = ".".join(platform.python_version_tuple()[:2]), platform.machine()
    if sys.platform != "linux":
        raise MiraError(
            "A bundle is for Linux. Elsewhere, install miralib and use `miralib train`."
        )
    if (about["python"], about["machine"]) != (python, machine):
        raise MiraError(
            f"{path} is for Python {about['python']} on {about['machine']}. "
            f"Make one with --python {python} --machine {machine}."
        )


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        None, None, __doc__, formatter_class=layout, allow_abbrev=False
    )
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--scale", default="gpu", help="the recipe (default: gpu)")
    parser.add_argument("--minutes", default="8", help="when to stop, or None (default: 8)")
    args, rest = parser.parse_known_args()
    try:
        folder = unpack(args.bundle)
    except (MiraError, OSError) as error:
        sys.exit(f"node: {error}")
    sys.path.insert(1, str(folder / "packages"))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[:2])  # for the workers that render
    # Models are found in the bundle under their usual names, so a trained model records those.
    os.environ.update(HF_HUB_CACHE=str(folder / "hub"), HF_HUB_OFFLINE="1")

    from miralib import cli

    cli.main(["train", *rest, "--render", "--scale", args.scale, "--minutes", args.minutes])


if __name__ == "__main__":
    main()
