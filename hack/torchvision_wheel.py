"""A CPU build of torchvision, for a machine whose pip has a folder with one of torch alone.

PyPI's torchvision is linked against the CUDA build of torch, and does not import beside any other.
conda-forge's is packed as a wheel here, so that environments and images install it as they install torch.
"""

import base64
import hashlib
import platform
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

from hack.host import CACHE, ROOT, locked, run
from hack.programs import conda_install, program

_LIBRARIES = ["giflib", "libjpeg-turbo", "libpng", "libstdcxx", "libwebp-base", "libzlib"]
"""What it links against besides torch and the C library."""


def missing_from(folders: list[Path]) -> list[Path]:
    """Folders with the wheel that each CPU build of torch in `folders` lacks."""
    pins = dict(re.findall(r"^(torch\w*)==([\d.]+)", (ROOT / "locks/dev.txt").read_text(), re.MULTILINE))

    def pythons(package: str) -> set[str]:
        pattern = f"{package}-{pins[package]}+cpu-cp*_{platform.machine()}.whl"
        return {wheel.name.split("-")[2] for folder in folders for wheel in folder.glob(pattern)}

    return [_folder(pins["torchvision"], tag) for tag in sorted(pythons("torch") - pythons("torchvision"))]


def _folder(version: str, python: str) -> Path:
    # The suffix makes an installer prefer it to PyPI's.
    name = f"torchvision-{version}+condaforge"
    wheel = CACHE / f"torchvision-{version}-{python}/{name}-{python}-{python}-linux_{platform.machine()}.whl"
    with locked("torchvision"):
        if wheel.exists():
            return wheel.parent
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            prefix = Path(scratch, "conda")
            build = f"torchvision={version}=cpu_py{python.removeprefix('cp')}_*"
            conda_install(prefix, [build, *_LIBRARIES], "--no-deps", "--always-copy")
            site = next(prefix.glob("lib/python*/site-packages"))
            for extension in list(site.glob("torchvision/*.so")):
                _bundle(extension, prefix / "lib")
            info = next(site.glob("*.dist-info")).rename(site / f"{name}.dist-info")
            metadata = (info / "METADATA").read_text()
            (info / "METADATA").write_text(re.sub(r"\nVersion: .*", r"\g<0>+condaforge", metadata, count=1))
            _pack(site, info, Path(scratch, "wheel"))
            wheel.parent.mkdir(exist_ok=True)
            Path(scratch, "wheel").rename(wheel)
    return wheel.parent


def _bundle(binary: Path, libraries: Path) -> None:
    """Copies the libraries beside it under names of their own, as auditwheel does.

    auditwheel itself leaves out libstdc++, of which conda-forge needs a newer one than Debian 12 has.
    """
    patchelf = program("patchelf")
    for needed in run(patchelf, "--print-needed", binary).split():
        if not (libraries / needed).exists():
            continue
        copy = binary.with_name(needed.replace(".so", "-torchvision.so", 1))
        if not copy.exists():
            shutil.copy(libraries / needed, copy)
            run(patchelf, "--set-soname", copy.name, copy)
            _bundle(copy, libraries)
        run(patchelf, "--replace-needed", needed, copy.name, binary)
    run(patchelf, "--set-rpath", "$ORIGIN", binary)


def _pack(site: Path, info: Path, path: Path) -> None:
    for name in ("INSTALLER", "RECORD", "REQUESTED", "direct_url.json"):
        (info / name).unlink(missing_ok=True)
    record = f"{info.name}/RECORD,,\n"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for file in sorted(site.rglob("*")):
            if file.is_file() and file.suffix != ".pyc":
                content, name = file.read_bytes(), str(file.relative_to(site))
                digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
                record += f"{name},sha256={digest},{len(content)}\n"
                wheel.writestr(name, content)
        wheel.writestr(f"{info.name}/RECORD", record)
