"""s3://, gs:// and az://, through obstore.

Left to itself, obstore asks the cloud's metadata server whenever it finds no credentials. That hangs
outside a cloud, and inside one it lends the node's identity, so it happens only on `useMetadataServer`.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.sources.base import Request, Tree, ignoring, inside
from quantfleet_runtime.sources.trust import untrusted

RETRIES = 5
_FREE_TEXT = ("service_account_key", "secret_access_key", "client_secret")

Config = dict[str, Any]
_Store = S3Store | GCSStore | AzureStore


def open_s3(request: Request) -> Tree:
    config = _settings(
        request,
        access_key_id="AWS_ACCESS_KEY_ID",
        secret_access_key="AWS_SECRET_ACCESS_KEY",
        session_token="AWS_SESSION_TOKEN",
        endpoint="AWS_ENDPOINT_URL_S3 AWS_ENDPOINT_URL AWS_ENDPOINT",
        region="AWS_REGION AWS_DEFAULT_REGION",
    )
    has_identity = (
        "access_key_id" in config
        or _in_environment("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")
        or _in_environment("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
        or _in_environment("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
    )
    return BucketTree(request, S3Store, config, has_identity, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")


def open_gcs(request: Request) -> Tree:
    config = _settings(
        request,
        service_account_key="GOOGLE_SERVICE_ACCOUNT_KEY key.json",
        bearer_token="GOOGLE_BEARER_TOKEN",
        base_url="GOOGLE_BASE_URL",
    )
    has_identity = (
        bool(config.keys() - {"base_url"})
        or _in_environment("GOOGLE_APPLICATION_CREDENTIALS")
        or Path("~/.config/gcloud/application_default_credentials.json").expanduser().is_file()
    )
    return BucketTree(request, GCSStore, config, has_identity, "GOOGLE_SERVICE_ACCOUNT_KEY")


def open_azure(request: Request) -> Tree:
    config = _settings(
        request,
        account_name="AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ACCOUNT",
        account_key="AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_KEY",
        sas_key="AZURE_STORAGE_SAS_TOKEN",
        endpoint="AZURE_STORAGE_ENDPOINT",
        client_id="AZURE_CLIENT_ID",
        client_secret="AZURE_CLIENT_SECRET",
        tenant_id="AZURE_TENANT_ID",
    )
    if "account_name" not in config:
        fix = request.where_to_set("AZURE_STORAGE_ACCOUNT_NAME")
        raise request.failure(Cause.INVALID_SPEC, f"{request.uri} needs its storage account; {fix}")
    can_log_in = "client_secret" in config or _in_environment("AZURE_FEDERATED_TOKEN_FILE")
    has_identity = bool(config.keys() & {"account_key", "sas_key"}) or (
        can_log_in and config.keys() >= {"client_id", "tenant_id"}
    )
    return BucketTree(request, AzureStore, config, has_identity, "AZURE_STORAGE_ACCOUNT_KEY")


def _settings(request: Request, **keys: str) -> Config:
    values = {option: request.setting(*names.split()) for option, names in keys.items()}
    return {option: value for option, value in values.items() if value}


def _in_environment(*names: str) -> bool:
    return all(os.environ.get(name) for name in names)


class BucketTree(Tree):
    def __init__(
        self, request: Request, kind: Callable[..., _Store], config: Config, has_identity: bool, keys: str
    ) -> None:
        self._request, self._keys = request, keys
        self._anonymous = not has_identity and not request.source.use_metadata_server
        self._check(config)
        bucket, _, key = request.address.partition("/")
        try:
            self._store = kind(
                bucket,
                config={**config, "skip_signature": self._anonymous},
                client_options=self._client_options(config),
                retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(hours=1)},
            )
        except (exceptions.BaseError, ValueError):
            # Its message may quote the value that it could not parse.
            message = f"the credentials or the CA for {request.uri} are incomplete or malformed"
            raise request.failure(Cause.SOURCE_DENIED, f"{message}; {request.where_to_set(keys)}") from None
        self.folder = request.new_folder()
        self._prefix = key.strip("/")
        if self._prefix and not key.endswith("/") and self._is_file(self._prefix):
            self._prefix, _, self.file = self._prefix.rpartition("/")

    def _check(self, config: Config) -> None:
        """obstore panics on a request that it cannot build, and prints the request as it does."""
        request = self._request
        if request.uri != request.source.uri or not re.match(r"[\w.-]+(/|$)", request.address, re.ASCII):
            message = (
                f"{request.uri} must be BUCKET/PATH, with no credentials or query; use secretRef for those"
            )
            raise request.failure(Cause.INVALID_SPEC, message)
        for option, value in config.items():
            form = r"[!-~]+"
            if option in ("endpoint", "base_url"):
                config[option] = value = (value if "://" in value else f"https://{value}").rstrip("/")
                form = r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./-]*)?"
            if option not in _FREE_TEXT and not re.fullmatch(form, value, re.ASCII):
                fix = request.where_to_set("its value")
                raise request.failure(
                    Cause.INVALID_SPEC, f"the {option} for {request.uri} is malformed; {fix}"
                )

    def _client_options(self, config: Config) -> Config:
        options: Config = {
            "allow_http": str(config.get("endpoint") or config.get("base_url")).startswith("http://"),
            # The default allows 30 seconds for a whole download. Only silence should end one.
            "timeout": timedelta(days=1),
            "read_timeout": timedelta(seconds=60),
            "connect_timeout": timedelta(seconds=15),
        }
        bundle = os.environ.get("AWS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
        if authority := self._request.secret("ca.crt") or (bundle and Path(bundle).read_text()):
            options["root_certificate"] = authority
        return options

    def _is_file(self, key: str) -> bool:
        # Without the right to list the whole bucket, S3 answers 403 for a key that does not exist.
        with ignoring(Cause.SOURCE_NOT_FOUND, Cause.SOURCE_DENIED), self._translated(self._request.uri):
            # An empty object is how consoles mark a folder.
            return self._store.head(key)["size"] > 0
        return False

    def sizes(self) -> dict[str, int]:
        start = len(self._prefix) + bool(self._prefix)
        with self._translated(self._request.uri):
            pages = self._store.list(self._prefix or None, chunk_size=1000)
            return {entry["path"][start:]: entry["size"] for page in pages for entry in page if entry["size"]}

    def download(self, name: str) -> Path:
        path = inside(self._request, self.folder, name)
        with self._translated(name), path.open("wb") as file:
            for chunk in self._store.get(f"{self._prefix}/{name}".lstrip("/")).stream(1 << 20):
                file.write(chunk)
        return path

    @contextmanager
    def _translated(self, name: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            raise self._explain(name, error) from None

    def _explain(self, name: str, error: Exception) -> Failure:
        """Quotes only the status and the error code: a server's answer repeats the access key."""
        request, said = self._request, str(error)
        status = found[1] if (found := re.search(r"status code: (\d{3})", said)) else ""
        code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", said)) else status
        if isinstance(error, FileNotFoundError | ValueError | exceptions.InvalidPathError) or status == "404":
            return request.failure(
                Cause.SOURCE_NOT_FOUND, f"{name} was not found ({code or 'invalid name'}); check uri"
            )
        if "redirect" in said.lower() or code == "AuthorizationHeaderMalformed":
            fix = request.where_to_set("AWS_REGION")
            return request.failure(Cause.SOURCE_NOT_FOUND, f"{request.uri} is in another region; {fix}")
        if status in ("400", "401", "403"):
            who = "anonymous access" if self._anonymous else "access"
            other = ", or set useMetadataServer" if self._anonymous else ""
            fix = request.where_to_set(self._keys) + other
            return request.failure(Cause.SOURCE_DENIED, f"{who} to {name} was refused ({code}); {fix}")
        if "certificate" in said.lower():
            return untrusted(request)
        return request.failure(
            Cause.SOURCE_UNAVAILABLE,
            f"cannot download {name} ({code or 'the connection failed'}); check the endpoint and any proxy",
        )
