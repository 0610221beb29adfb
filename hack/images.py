"""Builds the Dockerfile's images for the test cluster, with buildah and without pulling anything.

The base images are stand-ins, made from Debian's packages and conda-forge's Python 3.10 and cosign.
All images get one tag, a hash of what went into them, and are kept uncompressed in one OCI layout.
"""

import hashlib
import json
import shutil
import ssl
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from hack import environments
from hack.host import CACHE, ROOT, Problem, locked, run, say
from hack.programs import conda_install, program, programs
from hack.testbed import containerd
from hack.testbed.archives import REFERENCE

REGISTRY = "localhost"
TARGETS = ("operator", "store", "serve", "build", "warboy", "rngd")
PROGRAMS = ("buildah", "containerd", "mmdebstrap", "skopeo")
LAYOUT = CACHE / "images/layout"

_STORAGE, _RUN = CACHE / "images/storage", CACHE / "images/run"
_NO_MOUNT = "overlay.skip_mount_home=true"
"""Otherwise the storage stays mounted on itself, and the cache cannot be deleted."""
_BASE, _WARBOY_BASE = "localhost/stand-in-python:3.11", "localhost/stand-in-python:3.10"
_COSIGN = "localhost/stand-in-cosign:3"
_SYSTEM_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def image_names(tag: str, targets: Sequence[str] = TARGETS) -> dict[str, str]:
    targets = [target for target in targets if target != "warboy" or not environments.warboy_obstacle()]
    return {target: f"{REGISTRY}/quantfleet-{target}:{tag}" for target in targets}


def content_tag(root: Path = ROOT) -> str:
    digest = hashlib.sha256()
    for path in _context(root):
        digest.update(f"{path}\0{hashlib.sha256((root / path).read_bytes()).hexdigest()}".encode())
    return digest.hexdigest()[:12]


def build_images(root: Path = ROOT, targets: Sequence[str] = TARGETS) -> str:
    """Returns the tag. The rngd image is the one without Furiosa's tools."""
    with locked("images"), _copied_context(root) as context:
        tag = content_tag(context)
        names = image_names(tag, targets)
        if set(names.values()) <= _exported():
            return tag
        programs(*PROGRAMS)
        _make_bases()
        _make_cosign()
        # Stages that several images share are built first, or each would build its own.
        _build(context, "package")
        _build(context, "base")
        chains = [("serve", "build", "rngd"), ("warboy", "operator", "store")]

        def build_chain(chain: tuple[str, ...]) -> None:
            for target in filter(names.__contains__, chain):
                say(f"Building the {target} image")
                _export(_build(context, target), names[target])
                containerd.add_to_seed(LAYOUT, names[target])

        with ThreadPoolExecutor() as pool:
            list(pool.map(build_chain, chains))
        return tag


def build_rngd_with_tools() -> str:
    """Returns its name in `LAYOUT`. Nodes do not start with it."""
    build_images()
    with locked("images"), _copied_context(ROOT) as context:
        name = f"{REGISTRY}/quantfleet-rngd-with-tools:{content_tag(context)}"
        if name not in _exported():
            say("Building the rngd image with Furiosa's tools")
            _export(_build(context, "rngd", rngd_tools=True), name)
        return name


@contextmanager
def _copied_context(root: Path) -> Iterator[Path]:
    """A copy, so that an edit during the build cannot give one tag two meanings."""
    with tempfile.TemporaryDirectory() as folder:
        for path in _context(root):
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / path, Path(folder, path))
        yield Path(folder)


def _context(root: Path) -> Iterator[Path]:
    """The files that .dockerignore lets through."""
    allowed = [line[1:] for line in (root / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    for name in [".dockerignore", "Dockerfile", *allowed]:
        for path in sorted([root / name, *(root / name).rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                yield path.relative_to(root)


def _buildah(*arguments: str | Path) -> str:
    storage = ("--root", _STORAGE, "--runroot", _RUN, "--storage-driver=overlay", "--storage-opt", _NO_MOUNT)
    return run("buildah", *storage, *arguments).strip()


def _build(context: Path, target: str, *, rngd_tools: bool = False) -> str:
    """Returns the image's ID. The build borrows the host's certificates, wheels and uv cache."""
    options = [*environments.source_options(), "--cache-dir=/uv-cache", "--link-mode=copy"]
    arguments = {
        "BASE": _BASE,
        "WARBOY_BASE": _WARBOY_BASE,
        "COSIGN": _COSIGN,
        "UV_OPTIONS": " ".join(options),
        "TORCH_OPTIONS": " ".join(environments.torch_options()),
    }
    if target == "rngd":
        arguments["RNGD_TOOLS"] = str(rngd_tools).lower()
    for option in environments.index_options():
        arguments["PIP_INDEX_URL"] = option.partition("=")[2]
    uv_cache = Path(environments.uv("cache", "dir").strip())
    uv_cache.mkdir(parents=True, exist_ok=True)
    volumes = [f"{uv_cache}:/uv-cache", *(f"{folder}:{folder}:ro" for folder in environments.wheel_folders())]
    if certificates := ssl.get_default_verify_paths().cafile:
        volumes.append(f"{Path(certificates).resolve()}:{_SYSTEM_CERTIFICATES}:ro")
    with tempfile.NamedTemporaryFile() as image_id:
        _buildah(
            *("build", "--layers", "--pull-never", "--isolation=chroot", "--network=host"),
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *(f"--volume={volume}" for volume in volumes),
            *(f"--target={target}", f"--iidfile={image_id.name}", context),
        )
        return Path(image_id.name).read_text().removeprefix("sha256:")


def _export(image_id: str, name: str) -> None:
    source = f"containers-storage:[overlay@{_STORAGE}+{_RUN}:{_NO_MOUNT}]@{image_id}"
    with locked("layout"):
        run(
            "skopeo",
            "copy",
            "--quiet",
            "--dest-oci-accept-uncompressed-layers",
            source,
            f"oci:{LAYOUT}:{name}",
        )


def _exported() -> set[str]:
    if not (LAYOUT / "index.json").exists():
        return set()
    manifests = json.loads((LAYOUT / "index.json").read_text())["manifests"]
    return {manifest.get("annotations", {}).get(REFERENCE) for manifest in manifests}


def _make_bases() -> None:
    try:
        _buildah("inspect", "--type=image", _WARBOY_BASE)
    except Problem:
        say("Making the base images from Debian's packages")
    else:
        return
    with tempfile.TemporaryDirectory(dir=CACHE) as folder, ThreadPoolExecutor() as pool:
        debian, python = Path(folder, "debian.tar"), Path(folder, "python")
        fetching = pool.submit(conda_install, python, ["python=3.10"])
        run(
            *("mmdebstrap", "--variant=apt", "--include=ca-certificates,python3-pip,python3-venv"),
            "--dpkgopt=force-unsafe-io",
            *(f"--dpkgopt=path-exclude=/usr/share/{unused}/*" for unused in ("doc", "locale", "man")),
            *("bookworm", debian),
        )
        fetching.result()
        _add_layer("scratch", debian, "/", _BASE)
        _add_layer(_BASE, python, "/usr/local", _WARBOY_BASE)


def _make_cosign() -> None:
    try:
        _buildah("inspect", "--type=image", _COSIGN)
    except Problem:
        _add_layer("scratch", program("cosign").resolve(), "/ko-app/cosign", _COSIGN)


def _add_layer(parent: str, content: Path, destination: str, name: str) -> None:
    container = _buildah("from", "--pull-never", parent)
    _buildah("add", "--quiet", container, content, destination)
    path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    _buildah("config", f"--env={path}", f"--env=SSL_CERT_FILE={_SYSTEM_CERTIFICATES}", container)
    _buildah("commit", "--quiet", "--rm", container, name)
