"""An artifact's signatures, kept where `cosign verify` looks: in a manifest under a tag made of its digest.

Each layer is a payload that names the digest, with its signature as an annotation. This is the layout
that cosign 2 and 3 both read, and it needs nothing of a registry but tags.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import Unscored, signature_tag
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.store import cosign
from quantfleet_runtime.store.base import Store
from quantfleet_runtime.store.manifest import MEDIA_TYPE, Blob, digest_of, parse

_PAYLOAD_TYPE = "application/vnd.dev.cosign.simplesigning.v1+json"
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
_SIGNATURE = "dev.cosignproject.cosign/signature"
_CLAIM = "cosign container image signature"
_LARGEST_PAYLOAD = 1 << 16

_Layer = dict[str, Any]


def sign(store: Store, digest: str, secret: Path, unscored: Unscored | None = None) -> None:
    """Keeps the signatures of other keys. One that this key has made already is not made again."""
    layers, key = _layers(store, digest), cosign.public_key(secret)
    if any(_vouches(store, layer, digest, [key]) for layer in layers):
        return
    critical = {
        "identity": {"docker-reference": store.location},
        "image": {"docker-manifest-digest": digest},
        "type": _CLAIM,
    }
    claims = {"gate": "none", **unscored.as_dict()} if unscored else {"gate": "passed"}
    with scratch_folder() as scratch:
        payload = scratch / "payload"
        payload.write_text(json.dumps({"critical": critical, "optional": claims}))
        annotations = {_SIGNATURE: cosign.sign(payload, secret)}
        layer = _upload(store, payload, _PAYLOAD_TYPE) | {"annotations": annotations}
    _write(store, digest, [*layers, layer])


def require_signed(store: Store, digest: str, trusted_keys: Sequence[str]) -> None:
    """The digest covers every file, and each is checked against it as it is read."""
    layers = _layers(store, digest)
    if any(_vouches(store, layer, digest, trusted_keys) for layer in layers):
        return
    problem = "has no valid signature by a key in" if layers else "is not signed, which it must be under"
    raise Failure(
        Cause.SIGNATURE_REFUSED,
        f"{digest} in {store.location} {problem} the chart's signing.trustedKeys; build it where "
        "signing.secretName holds a trusted key, and copy it with `quantfleet promote`",
    )


def copy(source: Store, digest: str, destination: Store) -> None:
    """Adds to the signatures that `destination` has."""
    if not (layers := _layers(source, digest)):
        return
    present = _layers(destination, digest)
    with scratch_folder() as scratch:
        for blob in map(_blob, layers):
            source.download(blob, scratch / "payload")
            destination.upload(blob, scratch / "payload")
    # A registry may refuse to write a tag twice.
    if added := [layer for layer in layers if layer not in present]:
        _write(destination, digest, [*present, *added])


def _layers(store: Store, digest: str) -> list[_Layer]:
    """Those that are whole. What is lost or garbled is no signature, and must not stop a new one."""
    content = store.read_manifest(signature_tag(digest)) or b""
    try:
        parse(content)
    except Failure:
        return []
    return [
        layer
        for layer in json.loads(content)["layers"]
        if isinstance(layer.get("annotations", {}).get(_SIGNATURE), str)
        and _blob(layer).size <= _LARGEST_PAYLOAD
        and store.has_blob(_blob(layer))
    ]


def _vouches(store: Store, layer: _Layer, digest: str, keys: Sequence[str]) -> bool:
    with scratch_folder() as scratch:
        payload = scratch / "payload"
        try:
            store.download(_blob(layer), payload)
        except Failure as failure:
            if failure.cause is not Cause.DIGEST_MISMATCH:
                raise
            return False
        signature = layer["annotations"][_SIGNATURE]
        return _names(payload, digest) and any(cosign.verifies(payload, signature, key) for key in keys)


def _names(payload: Path, digest: str) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        critical = json.loads(payload.read_bytes())["critical"]
        return (critical["type"], critical["image"]["docker-manifest-digest"]) == (_CLAIM, digest)
    return False


def _blob(layer: _Layer) -> Blob:
    return Blob(layer["digest"], int(layer["size"]))


def _upload(store: Store, file: Path, media_type: str) -> _Layer:
    blob = Blob(digest_of(file.read_bytes()), file.stat().st_size)
    store.upload(blob, file)
    return {"mediaType": media_type, "size": blob.size, "digest": blob.digest}


def _write(store: Store, digest: str, layers: Sequence[_Layer]) -> None:
    with scratch_folder() as scratch:
        rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
        (scratch / "config").write_text(json.dumps({"architecture": "", "os": "", "rootfs": rootfs}))
        config = _upload(store, scratch / "config", _CONFIG_TYPE)
    document = {"schemaVersion": 2, "mediaType": MEDIA_TYPE, "config": config, "layers": layers}
    store.write_manifest(parse(json.dumps(document).encode()), signature_tag(digest))
