from pathlib import Path

from hack.reference import reference


def test_the_resource_reference_is_up_to_date():
    committed = Path(__file__).parents[2] / "docs/resource.md"
    assert committed.read_text() == reference(), "run `make generate`"
