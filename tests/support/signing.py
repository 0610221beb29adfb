"""Keys, and the stock `cosign` as a user runs it."""

import subprocess

from tests.support.programs import program

PASSWORD = "correct horse"
NO_WAY_OUT = {"HTTPS_PROXY": "http://127.0.0.1:1"}


def cosign(folder, *arguments, **variables):
    environment = {"HOME": str(folder), "COSIGN_PASSWORD": PASSWORD, **NO_WAY_OUT, **variables}
    command = [program("cosign"), *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def new_key(folder):
    """Fills the folder as the signing Secret would, and returns the public key."""
    folder.mkdir(parents=True, exist_ok=True)
    cosign(folder, "generate-key-pair").check_returncode()
    (folder / "cosign.password").write_text(PASSWORD)
    return (folder / "cosign.pub").read_text()


def verify(folder, reference, **variables):
    """With the key in `folder`."""
    options = ("--key=cosign.pub", "--insecure-ignore-tlog", "--allow-http-registry")
    return cosign(folder, "verify", *options, reference, **variables)
