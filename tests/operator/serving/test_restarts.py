import pytest

from tests.operator.serving.world import serving


def kill(world, pod):
    pod.set(exits=pod.exits + 1, exit_reason="OOMKilled")
    world.run(10)


@pytest.mark.parametrize("lag", [0, 2])
def test_pods_that_were_killed_and_are_ready_again_leave_a_trace(lag):
    world = serving(lag=lag)
    for pod in (world.pods[0], world.pods[0], world.pods[1]):
        kill(world, pod)
    assert [(notice.reason, notice.warning) for notice in world.notices] == [("PodRestarted", True)] * 3
    world.evict(world.pods[0])
    world.settle()
    (warning,) = world.plan.warnings
    assert "3 times" in warning
    assert "ran out of memory; raise serving.resources.limits.memory" in warning
    assert world.plan.state == "Settled"
    assert warning in world.plan.message

    world.now += 24 * 3600
    assert (world.run(2).plan.warnings, world.plan.wake_after, world.plan.history[0].restarts) == (
        [],
        None,
        3,
    )


def test_a_new_revision_does_not_answer_for_the_restarts_of_the_old():
    world = serving()
    kill(world, world.pods[0])
    world.deliver("good-2").settle()
    assert (world.plan.warnings, [entry.restarts for entry in world.plan.history]) == ([], [None, 1])
