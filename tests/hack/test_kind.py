"""Which builder the demo on kind calls. Scripts stand in for Docker and buildx."""

import pytest

from hack import kind
from tests.support.folders import write


@pytest.mark.parametrize(("has_plugin", "builder"), [(True, "docker buildx"), (False, "docker-buildx")])
def test_images_are_built_whether_or_not_docker_has_buildx(tmp_path, monkeypatch, has_plugin, builder):
    record = f'#!/bin/sh\necho "${{0##*/}} $*" >{tmp_path}/call\n'
    scripts = {"docker": f"{record}exit {int(not has_plugin)}\n", "docker-buildx": record}
    for script in write(tmp_path / "bin", {n: text.encode() for n, text in scripts.items()}).iterdir():
        script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    kind.build_image("rngd", "localhost/quantfleet-rngd:1")
    call = (tmp_path / "call").read_text()
    assert call.startswith(f"{builder} build ")
    assert {"--load", "--target=rngd", "--build-arg=RNGD_TOOLS=false"} < set(call.split())
