"""hf://[datasets/]OWNER/NAME[@REVISION][/PATH], on Hugging Face or the mirror in HF_ENDPOINT."""

import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from huggingface_hub import HfApi, close_session, constants, errors, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.sources import web
from quantfleet_runtime.sources.base import Request, Tree, inside, without_urls
from quantfleet_runtime.sources.local import LocalTree
from quantfleet_runtime.sources.trust import untrusted

T = TypeVar("T")

_ADDRESS = re.compile(
    r"(?:(?P<kind>dataset|model)s/)?(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>[^@]*))?"
)


class HubTree(Tree):
    def __init__(self, request: Request) -> None:
        self._request = request
        if request.uri != request.source.uri:
            message = f"an hf:// URI takes no credentials or query; {request.where_to_set('HF_TOKEN')}"
            raise request.failure(Cause.INVALID_SPEC, message)
        address = _ADDRESS.fullmatch(request.address)
        if address is None:
            raise self._malformed()
        self._kind = address["kind"] or ("dataset" if request.wants_data else "model")
        self._repository = address["repository"]
        # Always named, as the standard client does: asked for no revision, a mirror may give an old commit.
        self._revision = unquote(address["revision"] or constants.DEFAULT_REVISION)
        path = (address["path"] or "").strip("/")

        # Their progress bars and request logs would show signed download links.
        disable_progress_bars()
        for library in ("httpx", "httpx2", "huggingface_hub.utils._http", "huggingface_hub.file_download"):
            logging.getLogger(library).setLevel(logging.ERROR)
        close_session()  # The shared client keeps the authorities that it was made with.
        self._api = HfApi(endpoint=request.setting("HF_ENDPOINT"), token=request.secret("HF_TOKEN", "token"))
        # A Job's home folder is read-only.
        own_cache = request.access.mounts is None or os.environ.keys() & {"HF_HOME", "HF_HUB_CACHE"}
        self._cache = Path(constants.HF_HUB_CACHE) if own_cache else request.access.scratch / "hub"
        self._storage = self._cache / f"{self._kind}s--{self._repository.replace('/', '--')}"
        self.version, files = self._retrying(self._cached if constants.HF_HUB_OFFLINE else self._listed)

        if path in files:
            path, _, self.file = path.rpartition("/")
        self._prefix = f"{path}/" if path else ""
        self._sizes = {
            n[len(self._prefix) :]: size for n, size in files.items() if n.startswith(self._prefix)
        }
        if not self._sizes:
            top = ", ".join(sorted({name.split("/")[0] for name in files})[:15])
            raise request.failure(
                Cause.SOURCE_NOT_FOUND, f'{self._repository} has no "{path}" (it has: {top})'
            )
        self.folder = self._storage / "snapshots" / self.version / path

    def _listed(self) -> tuple[str, dict[str, int]]:
        info = self._api.repo_info(
            self._repository, revision=self._revision, repo_type=self._kind, timeout=60
        )
        entries = self._api.list_repo_tree(
            self._repository, revision=info.sha, repo_type=self._kind, recursive=True
        )
        files = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        # The client notes a branch's commit, for offline use, only when it resolves the branch itself.
        if self._revision != info.sha:
            with suppress(OSError):
                inside(self._request, self._storage / "refs", self._revision).write_text(str(info.sha))
        return str(info.sha), files

    def _cached(self) -> tuple[str, dict[str, int]]:
        snapshot = snapshot_download(
            self._repository,
            repo_type=self._kind,
            revision=self._revision,
            cache_dir=self._cache,
            local_files_only=True,
            allow_patterns=[],
        )
        return Path(snapshot).name, LocalTree(self._request, Path(snapshot), None).sizes()

    def sizes(self) -> dict[str, int]:
        return self._sizes

    def download(self, name: str) -> Path:
        if name not in self._sizes:
            raise self._request.failure(Cause.SOURCE_NOT_FOUND, f"there is no file {name}")
        self._retrying(
            lambda: self._api.hf_hub_download(
                self._repository,
                self._prefix + name,
                repo_type=self._kind,
                revision=self.version,
                cache_dir=self._cache,
            ),
            attempts=2,  # The client retries and resumes within each.
        )
        return self.folder / name

    def _retrying(self, call: Callable[[], T], attempts: int = 5) -> T:
        pauses = iter(() if constants.HF_HUB_OFFLINE else web.RETRY_SECONDS[: attempts - 1])
        while True:
            try:
                return call()
            except Exception as error:
                if isinstance(error, Failure) or (isinstance(error, OSError) and error.errno):
                    raise
                failure = self._explain(error)
            if not failure.cause.transient or (pause := next(pauses, None)) is None:
                raise failure
            time.sleep(pause)

    def _malformed(self) -> Failure:
        message = f"{self._request.uri} is not of the form hf://[datasets/]OWNER/NAME[@REVISION][/PATH]"
        return self._request.failure(Cause.INVALID_SPEC, message)

    def _explain(self, error: BaseException) -> Failure:
        request, name = self._request, f"the {self._kind} {self._repository}"
        token = request.where_to_set("HF_TOKEN")
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError):
            return self._malformed()
        if isinstance(error, errors.GatedRepoError):
            return request.failure(Cause.SOURCE_DENIED, f"{name} is gated; accept its terms, and {token}")
        if isinstance(error, errors.RevisionNotFoundError):
            return request.failure(Cause.SOURCE_NOT_FOUND, f'{name} has no revision "{self._revision}"')
        if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            message = f"{name} was not found; check its name, or if it is private, {token}"
            return request.failure(Cause.SOURCE_NOT_FOUND, message)
        if status in (401, 403):
            return request.failure(Cause.SOURCE_DENIED, f"access to {name} was refused ({status}); {token}")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return untrusted(request)
        # An error about a malformed header quotes the header.
        detail = re.sub(r"Bearer .*", "Bearer ...", without_urls(error))
        message = f"cannot download {name} ({detail}); check the network, any proxy and HF_ENDPOINT"
        return request.failure(Cause.SOURCE_UNAVAILABLE, message)
