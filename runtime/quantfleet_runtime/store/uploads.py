"""Sends blobs to a registry: whole if that works, and otherwise in pieces that resume.

Whole comes first because every registry takes it. Google's takes no pieces, and the others each
have their own bounds on a piece's size.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urljoin

import requests

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store.connection import Connection
from quantfleet_runtime.store.manifest import Blob
from quantfleet_runtime.store.retries import Refusal, Retries

_LARGEST_PIECE = 16 << 20
_SMALLEST_PIECE = 1 << 20
"""What nginx lets through by default."""
_BINARY = {"Content-Type": "application/octet-stream"}
_CUT = (None, 408, 502, 504, 524)
"""No answer, or that of a proxy which gave up on a long request."""


@dataclass
class _Upload:
    blob: Blob
    file: BinaryIO
    piece: int | None
    """None sends the blob whole."""
    url: str = ""
    """Empty until the registry has opened the upload."""
    offset: int = 0
    sending: int = 0
    """The size of the body that is under way, or that was when a request failed."""
    least_piece: int = 0
    pieces_refused: bool = False

    def follow(self, answer: requests.Response) -> None:
        self.url = urljoin(answer.url, answer.headers.get("Location", self.url))


class Uploader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._piece_under_cap: int | None = None
        """Set once a request was too large, so that the next blob need not find that out again."""

    def upload(self, blob: Blob, source: Path) -> None:
        with source.open("rb") as file:
            upload, retries, furthest = _Upload(blob, file, self._piece_under_cap), Retries(), 0
            while True:
                try:
                    return self._send(upload)
                except Refusal as refusal:
                    if upload.offset > furthest:
                        retries, furthest = Retries(), upload.offset
                    self._recover(upload, refusal, retries)

    def _send(self, upload: _Upload) -> None:
        request, blob = self._connection.request, upload.blob
        if not upload.url:
            upload.offset = upload.sending = 0
            opened = request("POST", "blobs/uploads/")
            upload.follow(opened)
            least = opened.headers.get("OCI-Chunk-Min-Length", "")
            upload.least_piece = int(least) if least.isdecimal() else 0
        elif upload.sending:
            self._catch_up(upload)
        piece = max(upload.piece or blob.size, upload.least_piece)
        whole = blob.size <= piece and not upload.offset
        while not whole and upload.offset < blob.size:
            upload.sending = min(piece, blob.size - upload.offset)
            upload.file.seek(upload.offset)
            span = {"Content-Range": f"{upload.offset}-{upload.offset + upload.sending - 1}"}
            upload.follow(request("PATCH", upload.url, _BINARY | span, data=upload.file.read(upload.sending)))
            # Not the answer's Range, which ECR leaves at the first piece.
            upload.offset += upload.sending
        upload.sending = blob.size if whole else 0
        body = upload.file if upload.sending else b""
        request("PUT", upload.url, _BINARY, params={"digest": blob.digest}, data=body)

    def _catch_up(self, upload: _Upload) -> None:
        """Skips what has arrived of a piece that broke off. A wrong answer fails the digest at the end."""
        try:
            answer = self._connection.request("GET", upload.url)
        except Refusal as refusal:
            if refusal.status in _CUT or refusal.throttled:
                raise
            return
        with answer:
            upload.follow(answer)
            last = re.search(r"0-(\d+)$", answer.headers.get("Range", ""))
        # A lead of one byte is none: Quay counts one too many, and an empty upload is 0-0.
        if last and upload.offset < int(last[1]) < upload.offset + upload.sending:
            upload.offset = int(last[1]) + 1

    def _recover(self, upload: _Upload, refusal: Refusal, retries: Retries) -> None:
        """Readies `upload` for another attempt, or raises."""
        in_pieces = bool(upload.offset) or 0 < upload.sending < upload.blob.size
        if not in_pieces:
            upload.url = ""
        # GitHub's registry says it with 416.
        if refusal.status == 413 or (refusal.status == 416 and "too large" in refusal.message):
            floor = max(_SMALLEST_PIECE, upload.least_piece)
            if upload.sending <= floor:
                raise _capped(refusal) from None
            power_of_two_below = 1 << ((upload.sending - 1).bit_length() - 1)
            self._piece_under_cap = max(floor, min(_LARGEST_PIECE, power_of_two_below))
            upload.url, upload.piece = "", self._piece_under_cap
        elif refusal.status in _CUT:
            if upload.sending and not upload.pieces_refused:
                upload.piece = upload.piece or _LARGEST_PIECE
            retries.pause(refusal)
        elif in_pieces and _has_lost_track(refusal):
            upload.url, upload.piece = "", self._piece_under_cap
            retries.pause(Refusal(Cause.STORE_UNAVAILABLE, refusal.message))
        elif not in_pieces or refusal.cause is not Cause.ARTIFACT_REFUSED:
            retries.pause(refusal)
        elif self._piece_under_cap:
            raise _capped(refusal) from None
        else:
            upload.url, upload.piece, upload.pieces_refused = "", None, True


def _has_lost_track(refusal: Refusal) -> bool:
    """The registry has dropped the upload, or holds other bytes of it than we think."""
    return refusal.status in (404, 416) or "BLOB_U" in refusal.message or "DIGEST_" in refusal.message


def _capped(refusal: Refusal) -> Failure:
    return Failure(
        Cause.ARTIFACT_REFUSED,
        f"{refusal}; it takes this file neither whole nor in pieces: raise the limit on a request's size "
        "in the registry, or in the proxy before it",
    )
