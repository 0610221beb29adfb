"""Limits, caps and broken connections. tests/support/registry_quirks.py stands in for what causes them."""

import os
import time
from email.utils import formatdate

import pytest

from quantfleet_api.failures import Cause
from quantfleet_runtime.store import open_store, uploads
from quantfleet_runtime.store.manifest import Blob, digest_of
from tests.support import registry_quirks as quirks
from tests.support.folders import refusal, write
from tests.support.registry_quirks import DROP, at, error
from tests.support.tls import server_context

PIECE = 1 << 20
WEIGHTS = os.urandom(5 * PIECE + 7)
BLOB = Blob(digest_of(WEIGHTS), len(WEIGHTS))


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(uploads, "_LARGEST_PIECE", PIECE)
    monkeypatch.setattr(uploads, "_SMALLEST_PIECE", PIECE // 4)


@pytest.fixture
def weights(tmp_path):
    return write(tmp_path / "in", {"weights": WEIGHTS}) / "weights"


@pytest.fixture
def send(weights, tmp_path):
    """Uploads the weights, checks what comes back, and returns the calls that carried them."""

    def run(registry):
        registry.calls.clear()
        registry.store.upload(BLOB, weights)
        registry.store.download(BLOB, tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == WEIGHTS
        return [call for call in registry.calls if call.uploads]

    return run


def uploading(call):
    return call.uploads


def downloading(call):
    return call.method == "GET" and "/blobs/sha256" in call.path


def test_a_blob_goes_in_one_request_where_nothing_is_in_the_way(hosted, send):
    assert [call.method for call in send(hosted())] == ["PUT"]


@pytest.mark.parametrize("limited", [uploading, downloading, lambda call: call.path == "/token"])
@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_obeyed(hosted, send, pauses, limited, status):
    send(hosted(at(limited, {1}, error(status, "TOOMANYREQUESTS", "", Retry_After="17")), quirks.Tokens()))
    assert pauses == [17]


def test_retry_after_may_be_a_date_or_nonsense_or_missing(hosted, pauses):
    headers = [{}, {"Retry-After": "soon"}, {"Retry-After": "²"}, {"Retry-After": "-5"}]
    headers.append({"Retry-After": formatdate(time.time() + 200, usegmt=True)})
    registry = hosted(lambda call: (429, headers.pop(0), b"") if headers else None)
    assert registry.store.resolve("tag") is None
    assert pauses[:4] == [1, 1, 2, 4]
    assert 100 < pauses[4] <= 200


@pytest.mark.parametrize("seconds", ["0", "21600"])
def test_a_limit_that_lasts_is_left_to_the_jobs_retry(hosted, pauses, seconds):
    registry = hosted(lambda call: error(429, "TOOMANYREQUESTS", "", Retry_After=seconds))
    failure = refusal(registry.store.resolve, "tag")
    assert failure.cause is Cause.STORE_UNAVAILABLE
    assert "limits requests" in failure.message
    assert sum(pauses) <= 300


@pytest.mark.parametrize(
    "others",
    [
        [],
        [quirks.ecr_stuck_range],
        [quirks.size_cap(PIECE // 2, error(416, "RANGE", "the request body is too large"))],
    ],
    ids=["nginx", "ecr", "github"],
)
def test_a_cap_on_requests_is_found_once_and_then_kept(hosted, send, others):
    registry = hosted(quirks.size_cap(PIECE), *others)
    send(registry)
    assert sum(len(call.body) for call in send(registry)) == BLOB.size


def test_pieces_are_as_large_as_the_registry_demands(hosted, send):
    def demands(call):
        call.added["OCI-Chunk-Min-Length"] = str(2 * PIECE)

    calls = send(hosted(demands, quirks.size_cap(3 * PIECE)))
    assert [len(call.body) // PIECE for call in calls] == [5, 2, 2, 1]


@pytest.mark.parametrize("obstacles", [[quirks.size_cap(100)], [quirks.size_cap(PIECE), quirks.no_pieces]])
def test_a_cap_that_nothing_gets_under_is_named(hosted, send, weights, obstacles):
    registry = hosted(*obstacles)
    failure = refusal(registry.store.upload, BLOB, weights)
    assert failure.cause is Cause.ARTIFACT_REFUSED
    assert "raise the limit on a request's size" in failure.message
    del registry.quirks[0]
    registry.store = open_store(registry.repository)
    send(registry)


@pytest.mark.parametrize("tls", [False, True])
def test_a_cut_upload_goes_on_in_pieces_and_repeats_only_those_that_broke(hosted, send, tmp_path, tls):
    cuts = at(uploading, {1}, quirks.cut_upload), at(uploading, {2, 4, 6, 8, 10}, DROP)
    registry = hosted(*cuts, tls=server_context(tmp_path) if tls else None)
    if tls:
        write(registry.secret, {"ca.crt": (tmp_path / "ca.crt").read_bytes()})
        registry.store = open_store(registry.repository, registry.secret)
    starts = [int(call.headers["Content-Range"].split("-")[0]) // PIECE for call in send(registry)[1:]]
    assert starts == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_an_upload_resumes_inside_a_piece_where_the_registry_says_how_far_it_got(hosted, send):
    keeper = quirks.KeepsHalfAPiece()
    calls = send(hosted(quirks.size_cap(PIECE), keeper, at(uploading, {2}, keeper.cut)))
    assert [int(call.headers["Content-Range"].split("-")[0]) / PIECE for call in calls[1:4]] == [0, 1, 1.5]


def test_quays_count_of_one_byte_too_many_skips_nothing(hosted, send):
    def status(call):
        asks = call.method == "GET" and "/uploads/" in call.path
        return (204, {"Range": f"bytes=0-{PIECE}"}, b"") if asks else None

    calls = send(hosted(quirks.size_cap(PIECE), status, at(uploading, {2}, DROP)))
    assert sum(len(call.body) for call in calls[1:]) == BLOB.size + PIECE


def test_an_upload_that_the_real_registry_drops_at_a_cut_starts_again(hosted, send):
    send(hosted(quirks.size_cap(PIECE), at(uploading, {3}, quirks.cut_upload)))


def test_a_cut_upload_is_sent_whole_again_to_a_registry_that_takes_no_pieces(hosted, send):
    calls = send(hosted(at(uploading, {1, 3}, quirks.cut_upload), quirks.no_pieces))
    assert [call.method for call in calls] == ["PUT", "PATCH", "PUT", "PUT"]


@pytest.mark.parametrize("answer", [DROP, error(500, "UNKNOWN", ""), error(404, "BLOB_UPLOAD_UNKNOWN", "")])
@pytest.mark.parametrize("first", [1, 2, 4, 9])
def test_an_upload_that_gets_no_further_ends(hosted, weights, answer, first):
    registry = hosted(quirks.size_cap(PIECE), at(lambda call: True, range(first, 100), answer))
    assert refusal(registry.store.upload, BLOB, weights).cause is Cause.STORE_UNAVAILABLE


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_goes_on_from_where_it_broke(hosted, send, ranges):
    def ignores_ranges(call):
        del call.headers["Range"]

    registry = hosted(*([] if ranges else [ignores_ranges]), at(downloading, {1, 2}, quirks.cut_download))
    send(registry)
    if ranges:
        asked = [call.headers["Range"] for call in registry.calls if downloading(call)]
        assert asked == [None, f"bytes={2 * PIECE}-", f"bytes={3 * PIECE}-"]


def test_a_download_that_gets_no_further_ends_and_leaves_no_file(hosted, send, tmp_path):
    registry = hosted()
    send(registry)
    registry.quirks.append(quirks.cut_download)
    assert refusal(registry.store.download, BLOB, tmp_path / "half").cause is Cause.STORE_UNAVAILABLE
    assert not (tmp_path / "half").exists()
