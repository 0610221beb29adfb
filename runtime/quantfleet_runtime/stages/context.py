"""Where the first release had `Access`, which callers of `fetch` and `read_dataset` must pass."""

from quantfleet_runtime.core.access import Access as Access
