"""The Python environments and their locks.

python3 -m hack.environments main|warboy|interop|rngd|rngd-reference|uv|lock [UV OPTION...]
"""

import os
import platform
import re
import sys
from functools import cache
from pathlib import Path

from hack import torchvision_wheel
from hack.host import CACHE, ROOT, Problem, command_line, locked, run, say
from hack.programs import conda_install, program, programs

MAIN = ROOT / ".venv"
WARBOY = ROOT / ".venv-warboy"
INTEROP = ROOT / ".venv-interop"
RNGD = ROOT / ".venv-rngd"
RNGD_REFERENCE = ROOT / ".venv-rngd-reference"

_LOCKS = ROOT / "locks"
# A CUDA build of torch asks for these itself. Left in a lock, they would follow the CPU build too.
_CUDA = re.compile(r"^(nvidia-|cuda-|triton==).*\n", re.MULTILINE)
_TORCH = "torch==2.13.0"


def uv_path() -> Path:
    if chosen := os.environ.get("UV"):
        return Path(chosen)
    requirement = (_LOCKS / "uv.txt").read_text().strip()
    folder = CACHE / requirement.replace("==", "-")
    with locked("uv"):
        if not (folder / "bin/uv").exists():
            say(f"Installing {requirement}")
            run(sys.executable, "-m", "venv", "--clear", folder)
            run(folder / "bin/python", "-m", "pip", "install", "--quiet", requirement)
    return folder / "bin/uv"


def uv(*arguments: str | Path) -> str:
    return run(uv_path(), *arguments, env={"UV_SYSTEM_CERTS": "1"}, cwd=ROOT)


@cache
def _pip_settings() -> dict[str, str]:
    """uv reads none of pip's settings, and a machine may reach its packages only through them."""
    try:
        # An environment that uv made has no pip.
        listing = run(Path(sys.base_prefix, "bin/python3"), "-m", "pip", "config", "list")
    except Problem:
        listing = ""
    settings = dict(re.findall(r"^(?:global|install)\.([\w-]+)='(.*)'$", listing, re.MULTILINE))
    for name in ("find-links", "index-url"):
        if value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"):
            settings[name] = value
    return settings


def wheel_folders() -> list[Path]:
    folders = [Path(link) for link in _pip_settings().get("find-links", "").split() if Path(link).is_dir()]
    return folders + torchvision_wheel.missing_from(folders)


def index_options() -> list[str]:
    index = _pip_settings().get("index-url")
    return [f"--default-index={index}"] if index else []


def source_options() -> list[str]:
    return index_options() + [f"--find-links={folder}" for folder in wheel_folders()]


def torch_options() -> list[str]:
    """Asks for the CPU build, which is gigabytes smaller, unless the machine names its own sources."""
    return [] if source_options() or sys.platform != "linux" else ["--torch-backend=cpu"]


def warboy_obstacle() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "Furiosa's quantizer exists only for Linux on x86-64"
    return None


def install_main() -> None:
    # Under PYTHONDONTWRITEBYTECODE, every import of torch would otherwise compile it again.
    _install(MAIN, ">=3.11", "dev.txt", "--compile-bytecode", *torch_options())


def install_warboy() -> None:
    if reason := warboy_obstacle():
        say(f"No Warboy environment: {reason}")
        return
    try:
        python = str(program("python3.10"))
    except Problem:
        python = "3.10"  # uv finds or downloads one.
    _install(WARBOY, python, "warboy.txt")


def install_interop() -> None:
    """Not compiled ahead: its one script imports a small part of it."""
    say(f"Installing {INTEROP.name}")
    uv("venv", "--clear", "--python", MAIN / "bin/python", INTEROP)
    uv(
        "pip",
        "install",
        "--python",
        INTEROP,
        *source_options(),
        *torch_options(),
        "-r",
        _LOCKS / "interop.txt",
    )


def rngd_obstacle() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "Furiosa's compiler exists only for Linux on x86-64"
    return None


def install_rngd() -> None:
    if reason := rngd_obstacle():
        raise Problem(reason)
    # The compiler builds code for the device's own Arm cores.
    programs("aarch64-linux-gnu-gcc", "/usr/aarch64-linux-gnu/include/stdint.h")
    say(f"Installing {RNGD.name}")
    uv("venv", "--clear", "--python", "3.11", RNGD)
    _install_as_locked(RNGD, "rngd.txt")


def install_rngd_reference() -> None:
    """conda-forge has a CPU build of the one torch that furiosa-torch is linked against."""
    if reason := rngd_obstacle():
        raise Problem(reason)
    conda_install(RNGD_REFERENCE, ["python=3.10", "pytorch=2.10.0=cpu*"])
    _install_as_locked(RNGD_REFERENCE, "rngd-reference.txt")


def _install_as_locked(folder: Path, lock: str) -> None:
    options = (*source_options(), "--no-deps", "--compile-bytecode")
    uv("pip", "install", "--python", folder / "bin/python", *options, "-r", _LOCKS / lock)


def _install(folder: Path, python: str, lock: str, *options: str) -> None:
    say(f"Installing {folder.name}")
    if not (folder / "bin/python").exists():
        current = sys.executable if python == ">=3.11" and sys.version_info >= (3, 11) else python
        uv("venv", "--clear", "--python", current, folder)
    uv("pip", "install", "--python", folder, *source_options(), *options, "-r", _LOCKS / lock, "-e", ROOT)


def lock(*options: str) -> None:
    """Keeps the versions that still fit. The images get the versions that the tests run on."""
    (CACHE / "torch.txt").write_text(_TORCH)
    same = ("--python-version=3.11", "--constraints", str(_LOCKS / "dev.txt"))
    torch = ("--python-version=3.11", "--constraints", str(CACHE / "torch.txt"))
    _compile("dev", "--extra=all", "--extra=timm", "--group=dev", "--universal", *torch, *options)
    for image, extra in (("operator", "operator"), ("serve", "serve"), ("build", "timm")):
        _compile(image, f"--extra={extra}", "--python-platform=x86_64-manylinux_2_36", *same, *options)
    _compile(
        "warboy",
        "--extra=warboy",
        "--python-platform=x86_64-manylinux_2_36",
        "--python-version=3.10",
        *options,
    )
    _compile("interop", "--group=interop", "--universal", *torch, *options, project=False)
    _lock_rngd("--python-platform=x86_64-manylinux_2_36", *options)


def _lock_rngd(*options: str) -> None:
    _compile("rngd", "--group=rngd", "--python-version=3.11", *options, project=False)
    bare = ("--group=rngd-bare", "--no-deps", "--python-version=3.11", *options)
    with (_LOCKS / "rngd.txt").open("a") as file:
        file.write(uv("pip", "compile", "--no-header", "--no-annotate", *index_options(), *bare))
    reference = ("--group=rngd-reference", "--no-emit-package=torch", "--python-version=3.10")
    _compile("rngd-reference", *reference, *options, project=False)


def _compile(name: str, *options: str, project: bool = True) -> None:
    path = _LOCKS / f"{name}.txt"
    sources = ["pyproject.toml"] if project else []
    uv("pip", "compile", *sources, "--no-header", "--no-annotate", "-o", path, *index_options(), *options)
    path.write_text("# Written by `make lock`.\n" + _CUDA.sub("", path.read_text()))


def main() -> None:
    match sys.argv[1:]:
        case ["main"]:
            install_main()
        case ["warboy"]:
            install_warboy()
        case ["interop"]:
            install_interop()
        case ["rngd"]:
            install_rngd()
        case ["rngd-reference"]:
            install_rngd_reference()
        case ["uv"]:
            print(uv_path())
        case ["lock", *options]:
            CACHE.mkdir(parents=True, exist_ok=True)
            lock(*options)
        case _:
            raise Problem("expected main, warboy, interop, rngd, rngd-reference, uv or lock")


if __name__ == "__main__":
    command_line(main)
