"""Where models and data come from."""

from typing import Annotated

from pydantic import Field

from quantfleet_api.schema import Rule, Section

SCHEMES = ("hf", "s3", "gs", "az", "oci", "http", "https", "pvc", "configmap")

ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
ColumnName = Annotated[str, Field(min_length=1, max_length=256)]


class SecretRef(Section):
    name: ObjectName
    """The name of a Secret in the resource's namespace."""


class Source(Section):
    uri: str = Field(min_length=1, max_length=2048)
    """Where to read from: hf://, s3://, gs://, az://, oci://, https://, pvc:// or configmap://."""
    secret_ref: SecretRef | None = None
    """A Secret with the source's credentials."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$", max_length=64)
    """The checksum that a single file or archive must have."""

    rules = (
        Rule(
            field="uri",
            message=f"must start with one of {', '.join(s + '://' for s in SCHEMES)}; "
            "local paths work only with `quantfleet build` and `quantfleet run`",
            cel=f"self.uri.matches('^({'|'.join(SCHEMES)})://.')",
            holds=lambda s: s.uri.partition("://")[0] in SCHEMES and bool(s.uri.partition("://")[2]),
            cluster_only=True,
        ),
    )


class Columns(Section):
    text: ColumnName | None = None
    """The text, or the first text of a pair."""
    text_pair: ColumnName | None = None
    """The second text of a pair."""
    image: ColumnName | None = None
    """The image, or the name of its file."""
    label: ColumnName | None = None
    """The expected answer."""


class DataSource(Source):
    split: str | None = Field(default=None, min_length=1, max_length=256)
    """The split to read, where the source has several."""
    columns: Columns = Columns()
    """Which column holds what. Obvious columns are found without it."""
