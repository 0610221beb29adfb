import pytest

from tests.operator.serving.test_language_models import fleet


@pytest.mark.parametrize("option", [{"accessLog": True}])
def test_what_a_language_models_server_lacks_is_refused_and_the_old_revision_serves_on(option):
    world = fleet()
    created, world.serving["server"] = world.created, option
    world.run(60)
    assert (world.plan.reason, world.created, world.ready()) == ("InvalidSpec", created, {"good-1": 1})
    assert f"remove serving.server.{next(iter(option))}" in world.plan.message
    del world.serving["server"]
    assert world.run(10).plan.state == "Settled"
