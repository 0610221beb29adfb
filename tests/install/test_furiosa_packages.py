"""The Warboy image's apt step, with the real apt. A signed repository in a folder stands in for Furiosa's."""

import hashlib
import os
import subprocess
from email.utils import formatdate

import pytest

from hack.host import ROOT
from tests.support.programs import program


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


@pytest.fixture
def gpg(tmp_path):
    (home := tmp_path / "gpg").mkdir(mode=0o700)
    yield lambda *arguments: run(program("gpg"), "--homedir", home, "--batch", "--passphrase=", *arguments)
    run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


@pytest.fixture
def install(tmp_path, gpg):
    """Runs the script with an apt that lives in `tmp_path`, and that only downloads."""
    repository, root = tmp_path / "repository", tmp_path / "root"
    for folder in ("etc/apt/sources.list.d", "var/lib/apt/lists", "var/cache/apt/archives", "var/lib/dpkg"):
        (root / folder).mkdir(parents=True)
    (root / "var/lib/dpkg/status").touch()
    (tmp_path / "apt.conf").write_text(
        f'Dir "{root}"; Dir::State::status "{root}/var/lib/dpkg/status";\n'
        'APT::Get::Download-Only "true"; APT::Sandbox::User "root"; APT::Architecture "amd64";\n'
    )
    repository.mkdir()
    (repository / "libnux.deb").write_bytes(package := b"a package")
    (repository / "Packages").write_bytes(
        index := b"Package: furiosa-libnux\nVersion: 1\nArchitecture: amd64\nFilename: libnux.deb\n"
        + f"Size: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n".encode()
    )
    (repository / "Release").write_text(
        f"Date: {formatdate(usegmt=True)}\n"
        f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} Packages\n"
    )
    for name in ("vendor", "stranger"):
        gpg("--quick-generate-key", name, "ed25519")
    gpg("--local-user=vendor", "--clearsign", "--output", repository / "InRelease", repository / "Release")

    def install(signer):
        (tmp_path / "signer").write_bytes(signer)
        variables = {
            "APT_CONFIG": str(tmp_path / "apt.conf"),
            "FURIOSA_APT_SOURCE": f"copy:{repository} ./",
            "FURIOSA_APT_SIGNER": (tmp_path / "signer").as_uri(),
            "TMPDIR": str(tmp_path),
        }
        command = ["sh", ROOT / "hack/image/install-furiosa-packages", "furiosa-libnux"]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        return result, [file.read_bytes() for file in root.glob("var/cache/apt/archives/*.deb")]

    return install


@pytest.mark.parametrize("form", ["--armor", "--no-armor"])
def test_packages_come_without_an_api_key(install, gpg, form):
    result, fetched = install(gpg(form, "--export", "vendor"))
    assert (result.returncode, fetched) == (0, [b"a package"]), result.stderr


def test_another_signers_packages_are_refused_and_the_message_names_a_way_out(install, gpg):
    result, fetched = install(gpg("--export", "stranger"))
    assert (result.returncode, fetched) == (1, [])
    assert "make images FURIOSA_PACKAGES=" in result.stderr


def test_make_asks_for_the_runtime_and_passes_a_key_only_if_there_is_one():
    def command(*variables):
        return run("make", "-n", "image-warboy", "BUILDER=docker", *variables, cwd=ROOT, text=True)

    assert "furiosa-libnux" in command()
    assert "--secret" not in command()
    assert '--secret "id=furiosa.conf,src=/my/key"' in command("FURIOSA_APT_KEY=/my/key")
    assert '"FURIOSA_PACKAGES="' in command("FURIOSA_PACKAGES=")
