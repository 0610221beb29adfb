from quantfleet_operator.control import debounce as beat


def test_the_beat_slows_for_a_busy_fleet_and_not_for_one_resource(monkeypatch):
    now = 100.0
    monkeypatch.setattr(beat.time, "monotonic", lambda: now)
    pace = beat.Beat()
    pace.count(50)
    assert pace.until_next() == 0.25
    pace.count(500)
    assert pace.until_next() == 1
    now += 30
    assert pace.until_next() == 0.25
