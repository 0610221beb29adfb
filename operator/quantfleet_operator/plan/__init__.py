"""From a resource and what exists to what should exist. Pure: no clock, and no calls."""
