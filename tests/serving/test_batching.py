from concurrent.futures import ThreadPoolExecutor

import pytest

from quantfleet_runtime.core.cpus import cpu_limit
from tests.serving import artifacts
from tests.serving.running import eventually, tokens


def while_busy(server, first, *others):
    """The responses to `others`, which all wait while `first` holds the only worker, and their runs."""
    server.take_runs()
    with ThreadPoolExecutor(len(others) + 1) as callers:
        with server.engine("hang"):
            callers.submit(server.post, json=first)
            eventually(server.take_runs)
            waiting = [callers.submit(server.post, json=request) for request in others]
            eventually(lambda: server.metric("quantfleet_queued_samples") == len(others))
        return [response.result() for response in waiting], server.take_runs()


def test_a_lone_request_runs_at_once_and_alone(words):
    words.take_runs()
    assert words.post(json=tokens(3, 3)).ok
    assert words.take_runs() == [[1, 2]]


def test_waiting_requests_share_batches_and_get_their_own_rows(words):
    requests = [tokens(*[3] * n, *[5] * (6 - n)) for n in range(6)]
    responses, runs = while_busy(words, tokens(3), *requests)
    assert runs == [[4, 6], [2, 6]]
    assert [r.json()["outputs"][0]["data"] for r in responses] == [[-2 * n, 2 * n] for n in range(6)]


def test_padding_changes_no_answer_and_short_texts_do_not_pay_for_long_ones(words):
    requests = [{"text": "good " + "film " * length} for length in (20, 21, 22, 1)]
    responses, runs = while_busy(words, tokens(3), *requests)
    assert sorted(runs) == [[1, 3], [3, 24]]
    assert [r.json() for r in responses] == [words.post(json=request).json() for request in requests]


def test_raw_tensors_of_different_lengths_are_never_padded(words):
    _, runs = while_busy(words, tokens(3), tokens(*[3] * 20), tokens(*[3] * 21))
    assert sorted(runs) == [[1, 20], [1, 21]]


def test_one_callers_bad_input_fails_no_batch_mate(words):
    responses, runs = while_busy(words, tokens(3), tokens(3), tokens(99), tokens(4))
    assert runs[0] == [3, 1]
    assert [r.status_code for r in responses] == [200, 400, 200]
    assert [responses[n].json()["outputs"][0]["data"] for n in (0, 2)] == [[-2, 2], [2, -2]]


def test_a_large_request_is_split_into_batches(words):
    words.take_runs()
    answer = words.post(json={"input_ids": [[3], [4]] * 5, "attention_mask": [[1]] * 10}).json()
    assert answer == {"logits": [[-2, 2], [2, -2]] * 5}
    assert words.take_runs() == [[4, 1], [4, 1], [2, 1]]


def test_an_npu_gets_only_its_compiled_batch_size(colours):
    colours.take_runs()
    pixels = [[[[float(n == channel)] * 8] * 8 for channel in range(3)] for n in (0, 1, 2, 1, 0)]
    logits = colours.post(json={"pixels": pixels}).json()["logits"]
    assert [row.index(1) for row in logits] == [0, 1, 2, 1, 0]
    assert colours.take_runs() == [[4, 3, 8, 8]] * 2


def test_rows_that_would_affect_each_other_run_alone(start, tmp_path):
    server = start(artifacts.centred(tmp_path, independent_rows=False), workers=1)
    responses, runs = while_busy(server, {"x": [[0, 0]]}, {"x": [[1, 3]]}, {"x": [[100, 300]]})
    assert [r.json()["y"] for r in responses] == [[[-1, 1]], [[-100, 100]]]
    assert runs == [[1, 2]] * 2
    assert server.post(json={"x": [[1, 3], [100, 300]]}).json()["y"] == [[-1, 1], [-100, 100]]


def test_a_model_that_mixes_its_rows_takes_each_request_alone_and_whole(start, tmp_path):
    server = start(artifacts.centred(tmp_path), workers=1)
    responses, runs = while_busy(server, {"x": [[0, 0]]}, {"x": [[1, 3]]}, {"x": [[0, 0], [4, 4]]})
    assert [r.json()["y"] for r in responses] == [[[-1, 1]], [[-2, -2], [2, 2]]]
    assert sorted(runs) == [[1, 2], [2, 2]]


def test_a_compiled_batch_is_not_shared_where_the_model_mixes_its_rows(start, tmp_path):
    artifact = artifacts.centred(tmp_path, target="Warboy", fixed_batch_size=4)
    server = start(artifact, simulate=True, workers=1)
    responses, runs = while_busy(server, {"x": [[0, 0]]}, {"x": [[1, 3]]}, {"x": [[100, 300]]})
    assert [r.json()["y"] for r in responses] == [[[-1, 1]], [[-100, 100]]]
    assert runs == [[4, 2]] * 2


def test_a_bare_model_whose_rows_stay_apart_is_batched(echo):
    assert "rows affect each other" not in echo.log()


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000"},
        {"cpu.max": "20000 100000"},
        {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_threads_follow_the_containers_limit_not_the_nodes_cores(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000")
    assert cpu_limit(tmp_path) == 64
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_limit(tmp_path) == 1
