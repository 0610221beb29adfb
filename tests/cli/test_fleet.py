"""What `quantfleet fleet` counts. tests/operator/test_claims_control_plane.py runs it on real claims."""

from quantfleet_api.devices import DRA_DRIVER
from quantfleet_cli.cluster.fleet import summarize
from quantfleet_cli.cluster.npus import claimed_devices, with_slices
from tests.operator.serving.parts import resource_slice


def claim(device, **more):
    result = {"driver": DRA_DRIVER, "pool": "a", "device": device, **more}
    return {"status": {"allocation": {"devices": {"results": [result]}}}}


def test_a_device_of_the_dra_driver_is_used_only_while_a_claim_holds_it():
    node = {
        "metadata": {"name": "a"},
        "spec": {},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }
    slices = [resource_slice("a", "rngd", "rngd", "rngd")]
    claims = [
        claim("npu0"),
        claim("npu1", adminAccess=True),
        claim("npu2", driver="gpu.test"),
        {"status": {}},
    ]
    (entry,) = summarize(with_slices([node], slices), [], None, claimed_devices(slices, claims))
    assert entry["status"] == "Ready"
    assert entry["npus"] == [{"resource": "npu.furiosa.ai:rngd", "used": 1, "free": 2}]
