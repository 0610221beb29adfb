"""oci://HOST/REPOSITORY[:TAG][@DIGEST]: files that `oras push` put into a registry."""

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.sources.base import Request, Tree
from quantfleet_runtime.sources.local import LocalTree
from quantfleet_runtime.sources.trust import untrusted
from quantfleet_runtime.store import pull_reference

_CAUSES = {
    Cause.STORE_UNAVAILABLE: Cause.SOURCE_UNAVAILABLE,
    Cause.STORE_DENIED: Cause.SOURCE_DENIED,
    Cause.ARTIFACT_NOT_FOUND: Cause.SOURCE_NOT_FOUND,
}


def open_artifact(request: Request) -> Tree:
    if request.uri != request.source.uri:
        message = "an oci:// URI takes no credentials or query; use secretRef, or `docker login` locally"
        raise request.failure(Cause.INVALID_SPEC, message)
    folder, secret = request.new_folder() / "files", request.secret_folder
    try:
        digest = pull_reference(request.uri, folder, secret, request.source.plain_http)
    except Failure as failure:
        if "CERTIFICATE_VERIFY_FAILED" in failure.message:
            raise untrusted(request) from None
        raise request.failure(_CAUSES.get(failure.cause, failure.cause), failure.message) from None
    return LocalTree(request, folder, folder, digest)
