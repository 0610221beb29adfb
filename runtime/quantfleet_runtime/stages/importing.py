"""Takes in what another cluster built, if it is fit to serve here."""

import logging
from collections.abc import Sequence
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import Spec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.artifact import INFO, ArtifactInfo, read_info, require_servable
from quantfleet_runtime.store import Store, open_store, signatures, split_reference
from quantfleet_runtime.store.manifest import describe

log = logging.getLogger(__name__)


def import_artifact(
    spec: Spec, simulate: bool, access: Access, output: Path, store: Store, trusted_keys: Sequence[str]
) -> tuple[str, ArtifactInfo]:
    source = spec.artifact
    if source is None:
        raise Failure(Cause.INVALID_SPEC, "spec.artifact is not set, so there is nothing to import")
    location, digest = split_reference(source.uri)
    secret = (
        access.mounts / "secret" / source.secret_ref.name if access.mounts and source.secret_ref else None
    )
    try:
        origin = open_store(location, secret, plain_http=source.plain_http)
        origin.pull(digest, output, only={INFO})
        if trusted_keys:
            signatures.require_signed(origin, digest, trusted_keys)
        info = read_info(output)
        require_servable(info, simulate=simulate)
        if info.summary.unscored and not source.allow_unscored:
            raise Failure(
                Cause.ARTIFACT_REFUSED,
                "it was built with rngd.asPublished, and has passed no gate; set artifact.allowUnscored to "
                "serve it all the same",
            )
        if info.target != spec.target:
            raise Failure(
                Cause.ARTIFACT_REFUSED,
                f"the artifact was built for {info.target}, but spec.target is {spec.target}",
            )
        origin.pull(digest, output)
        # Pushing the folder then yields the digest that the user named.
        if describe(output).digest != digest:
            raise Failure(Cause.ARTIFACT_REFUSED, "it was repacked; copy it with `quantfleet promote`")
    except Failure as failure:
        raise Failure(failure.cause, f"artifact: {failure}") from failure
    store.push(output, f"imported-{digest.removeprefix('sha256:')}")
    try:
        signatures.copy(origin, digest, store)
    except Failure as failure:
        if trusted_keys:
            raise
        log.warning("Signatures, if the artifact has any, were not copied: %s", failure)
    return digest, info
