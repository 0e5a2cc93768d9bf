"""ONNX Runtime for browsers, which npm downloads once."""

import base64
import hashlib
import shutil
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from miralib.errors import MiraError
from miralib.files import atomic, home

PACKAGE, VERSION = "onnxruntime-web", "1.31.1"
# What `npm view onnxruntime-web@VERSION dist.integrity` prints after "sha512-".
SHA512 = "5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw=="
SCRIPT, WASM = "ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm"


def runtime() -> tuple[bytes, bytes]:
    """Its script and its WebAssembly."""
    archive = home() / "web" / f"{PACKAGE}-{VERSION}.tgz"
    if not _is_genuine(archive):
        _download(archive)
    with tarfile.open(archive) as tar:
        script, wasm = (tar.extractfile(f"package/dist/{name}") for name in (SCRIPT, WASM))
        assert script and wasm
        return script.read(), wasm.read()


def _is_genuine(archive: Path) -> bool:
    if not archive.is_file():
        return False
    digest = hashlib.sha512(archive.read_bytes()).digest()
    return base64.b64encode(digest).decode() == SHA512


def _download(archive: Path) -> None:
    wanted = f"{PACKAGE}@{VERSION}"
    otherwise = f"Or run `npm pack {wanted}` on another machine, and copy its file to {archive}."
    if not (npm := shutil.which("npm")):
        raise MiraError(f"The page needs {wanted}. Install Node.js, with npm. {otherwise}")
    with TemporaryDirectory() as folder:
        command = [npm, "pack", wanted, "--loglevel=error", "--fetch-retries=0"]
        done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise MiraError(f"npm could not download {wanted}:\n{done.stderr}{otherwise}")
        packed = Path(folder, archive.name)
        if not _is_genuine(packed):
            raise MiraError(f"What npm gave as {wanted} does not have that package's checksum.")
        with atomic(archive) as partial:
            shutil.copyfile(packed, partial)
