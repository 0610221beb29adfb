"""Artifacts as OCI artifacts, in a registry or in a layout folder."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store import signatures
from quantfleet_runtime.store.base import Store
from quantfleet_runtime.store.layout import Layout

__all__ = ["Store", "open_store", "pull_artifact", "pull_reference", "split_reference"]

log = logging.getLogger(__name__)

CACHE_SECONDS = 14 * 24 * 3600
"""How long a node's or a workstation's cache keeps a blob that nothing reads."""


def open_store(location: str, credentials: Path | None = None, *, plain_http: bool = False) -> Store:
    """`location` is http(s)://HOST/REPOSITORY, oci://HOST/REPOSITORY or a folder."""
    scheme, separator, rest = location.partition("://")
    if not separator:
        return Layout(Path(location))
    from quantfleet_runtime.store.registry import Registry  # A local server starts faster without it.

    if scheme == "oci":
        scheme = "http" if plain_http else "https"
    return Registry(f"{scheme}://{rest}", credentials)


def split_reference(uri: str) -> tuple[str, str]:
    """[oci://]HOST/REPOSITORY[:TAG][@DIGEST] as a location and the digest, or else the tag."""
    host, _, path = uri.removeprefix("oci://").partition("/")
    path, _, digest = path.partition("@")
    repository, _, tag = path.partition(":")
    return f"oci://{host}/{repository}", digest or tag or "latest"


def pull_reference(uri: str, folder: Path, credentials: Path | None, plain_http: bool = False) -> str:
    location, reference = split_reference(uri)
    store = open_store(location, credentials, plain_http=plain_http)
    manifest = store.manifest(reference)
    if not manifest.files:
        raise Failure(
            Cause.ARTIFACT_REFUSED, f"{store.location} holds no named files; push them with `oras push`"
        )
    return store.pull(manifest.digest, folder)


def pull_artifact(
    repository: str,
    digest: str,
    folder: Path,
    credentials: Path | None,
    cache_dir: Path | None,
    trusted_keys: Sequence[str] = (),
) -> None:
    """With the artifact whole in `cache_dir`, the store is not contacted. A broken cache is only slower."""
    cache = Layout(cache_dir) if cache_dir else None
    if cache:
        with suppress(Failure, OSError):
            if trusted_keys:
                signatures.require_signed(cache, digest, trusted_keys)
            cache.pull(digest, folder)
            log.info("Read %s from the node's cache", digest)
            return
    store = open_store(repository, credentials)
    if trusted_keys:
        signatures.require_signed(store, digest, trusted_keys)
    store.pull(digest, folder)
    log.info("Downloaded %s", digest)
    if cache:
        try:
            cache.forget_unused(CACHE_SECONDS)
            cache.push(folder, None, overwrite=True)
            if trusted_keys:
                signatures.copy(store, digest, cache)
        except (Failure, OSError) as error:
            log.warning("Cannot write to the node's cache: %s", error)
