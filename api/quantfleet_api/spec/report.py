"""What the build's report measures besides accuracy."""

from typing import Annotated

from pydantic import Field

from quantfleet_api.schema import Section


class Report(Section):
    batch_sizes: list[Annotated[int, Field(ge=1, le=1024)]] = Field(default=[1], min_length=1, max_length=8)
    """The batch sizes to measure latency and throughput at."""
    input_lengths: list[Annotated[int, Field(ge=1, le=32_768)]] | None = Field(
        default=None, min_length=1, max_length=8
    )
    """For text: the lengths to measure at, in tokens. When unset, the calibration rows' median."""
    duration_seconds: int | None = Field(default=None, ge=1, le=600)
    """About how long each model is timed at each batch size and length. When unset, under two seconds."""
    warmup_runs: int = Field(default=1, ge=0, le=1000)
    """How many times each model runs before it is timed."""
    show_rows: bool = True
    """Whether the report of a failed gate shows the rows that changed most, as text or thumbnails.
    A detector's report shows them when it passes, too."""
