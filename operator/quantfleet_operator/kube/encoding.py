"""Fast JSON. It stands apart from `naming`, which the CLI imports where msgspec is not installed."""

import msgspec

sorted_json = msgspec.json.Encoder(order="sorted").encode
"""Ten times as fast as what `short_hash` uses. For text whose respelling would cost one write at most."""
