"""Advice applied to a manifest, as `kubectl patch --type=merge` applies it."""

import yaml


def follow(advice, spec):
    return _merged(spec, yaml.safe_load(advice["yaml"])["spec"])


def _merged(document, patch):
    if not isinstance(patch, dict):
        return patch
    merged = {**document, **{key: _merged(document.get(key, {}), value) for key, value in patch.items()}}
    return {key: value for key, value in merged.items() if value is not None}
