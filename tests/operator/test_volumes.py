"""The user's own volumes, in Jobs and in serving pods."""

import pytest
from pydantic import ValidationError

from quantfleet_api import UNDO_ANNOTATION
from quantfleet_api.spec.pods import PodOptions
from tests.operator.serving.world import World, serving
from tests.support.build_world import BuildWorld

VOLUMES = [
    {"mountPath": "/mnt/ca", "configMapName": "ca"},
    {"mountPath": "/mnt/ca-key", "secretName": "key"},
    {"mountPath": "/data", "claimName": "models"},
]
SOURCES = {
    "/mnt/ca": {"configMap": {"name": "ca"}},
    "/mnt/ca-key": {"secret": {"secretName": "key"}},
    "/data": {"persistentVolumeClaim": {"claimName": "models", "readOnly": True}},
}


def at(*paths):
    return [{"mountPath": path, "configMapName": "a"} for path in paths]


BAD_VOLUMES = [
    ([{"mountPath": "/a"}], "exactly one of"),
    ([{"mountPath": "/a", "secretName": "a", "claimName": "a"}], "exactly one of"),
    *((at(path), "neither in nor above") for path in ("/tmp", "/var", "/run/quantfleet/store", "/app/bin")),
    *((at(path), "should match") for path in ("/", "a", "/a/../tmp", "//tmp", "/./tmp", "/mnt/")),
    (at("/a", "/a"), "must differ"),
    (at("/a/b", "/a"), "must differ"),
]


def own(pod, container):
    """What the container has at the user's paths, which must be read-only."""
    sources = {volume["name"]: {k: v for k, v in volume.items() if k != "name"} for volume in pod["volumes"]}
    assert len(sources) == len(pod["volumes"])
    mounts = [mount for mount in container["volumeMounts"] if mount["mountPath"] in SOURCES]
    assert all(mount["readOnly"] for mount in mounts)
    return {mount["mountPath"]: sources[mount["name"]] for mount in mounts}


def language_model(**options):
    world = World(nodes=1, target="RNGD", server={"tokenSecretRef": {"name": "token"}}, **options)
    changes = {"allow_unconfined_seccomp": True, "node_cache_path": "/cache"}
    world.settings = world.settings.model_copy(update=changes)
    pod = world.deliver("good-1", rngds=1).run(2).object("Deployment")["spec"]["template"]["spec"]
    return pod, [*pod["initContainers"], *pod["containers"]]


@pytest.mark.parametrize(("volumes", "advice"), BAD_VOLUMES)
def test_a_bad_volume_is_refused(volumes, advice):
    with pytest.raises(ValidationError, match=advice):
        PodOptions.model_validate({"volumes": volumes})


def test_no_path_that_our_pods_mount_can_be_taken():
    job = BuildWorld(model={"uri": "pvc://models/bert"}).job["spec"]["template"]["spec"]
    containers = [*job["containers"], *language_model()[1]]
    paths = {mount["mountPath"] for container in containers for mount in container["volumeMounts"]}
    assert len(paths) >= 7
    for path in paths:
        with pytest.raises(ValidationError, match="neither in nor above"):
            PodOptions.model_validate({"volumes": at(path)})


def test_every_job_but_the_signing_one_gets_them_and_a_sources_claim_is_named_once():
    world = BuildWorld(
        settings={"signing_secret": "signing-key"},
        model={"uri": "pvc://models/bert"},
        jobs={"volumes": VOLUMES},
    )
    for _ in range(3):
        world.succeed()
    pods = [job["spec"]["template"]["spec"] for job in world.created]
    assert [own(pod, pod["containers"][0]) for pod in pods] == [SOURCES, SOURCES, SOURCES, {}]
    assert [sum("persistentVolumeClaim" in volume for volume in pod["volumes"]) for pod in pods] == [
        1,
        1,
        1,
        0,
    ]


def test_a_language_models_engine_gets_no_secret_and_the_step_that_runs_as_root_nothing():
    pod, containers = language_model(volumes=VOLUMES)
    assert {container["name"]: own(pod, container) for container in containers} == {
        "own-cache": {},
        "pull": SOURCES,
        "engine": {path: source for path, source in SOURCES.items() if "secret" not in source},
        "sidecar": {},
    }


def test_a_server_gets_them_and_no_undo_brings_back_pods_that_mount_what_is_now_the_signing_key():
    world = serving(volumes=VOLUMES)
    first, pod = world.plan.serving.name, world.pods[0].template["spec"]
    assert own(pod, pod["containers"][0]) == SOURCES
    del world.serving["volumes"]
    world.settle()
    created = world.created
    world.settings = world.settings.model_copy(update={"signing_secret": "key"})
    world.metadata["annotations"][UNDO_ANNOTATION] = first
    (refusal,) = (notice for notice in world.run(60).notices if notice.reason == "UndoRefused")
    assert ("signing key" in refusal.message, world.created) == (True, created)
