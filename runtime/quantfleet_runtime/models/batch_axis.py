"""Which axis of each tensor is the batch, going by the shapes that an ONNX graph declares."""

import re
from collections.abc import Mapping, Sequence

Dims = Sequence[int | str]
"""A size, or the name of a free axis, which may be empty."""

_BATCH = re.compile(r"batch|^bs?z?$", re.IGNORECASE)
_TIME = re.compile(r"seq|time|step|len|frame|^[tl]$", re.IGNORECASE)


def batch_axes(inputs: Mapping[str, Dims], outputs: Mapping[str, Dims]) -> dict[str, int]:
    """By name, for the tensors whose batch is not their first axis."""
    shapes = [dims for dims in inputs.values() if dims]
    symbol = _symbol(shapes, [dims for dims in outputs.values() if dims])
    axes = {name: _named_axis(dims, symbol) for name, dims in {**outputs, **inputs}.items()}
    for name, dims in inputs.items():
        if axes[name] is None and dims and not _may_be_batch(dims[0]):
            axes[name] = _axis_like_the_others(dims, [other[0] for other in shapes])
    return {name: axis for name, axis in axes.items() if axis}


def _symbol(inputs: Sequence[Dims], outputs: Sequence[Dims]) -> str | None:
    """What the graph calls its batch."""
    names = [dim for dims in inputs for dim in dims if isinstance(dim, str) and dim]
    if called := next(filter(_BATCH.search, names), None):
        return called
    # A free axis after a batch of 1 is usually a length, whatever it is called.
    if all(dims[0] == 1 for dims in inputs):
        return None
    shared = [name for name in names if all(name in dims for dims in inputs) and not _TIME.search(name)]
    leading = {dims[0] for dims in (*inputs, *outputs)}
    time_first = any(_TIME.search(str(dims[0])) for dims in inputs)
    return next((name for name in shared if name in leading or (time_first and name.lower() == "n")), None)


def _named_axis(dims: Dims, symbol: str | None) -> int | None:
    if symbol in dims:
        return dims.index(symbol)
    return next((axis for axis, dim in enumerate(dims) if _BATCH.search(str(dim))), None)


def _may_be_batch(dim: int | str) -> bool:
    return isinstance(dim, str) or dim == 1


def _axis_like_the_others(dims: Dims, first_axes: Dims) -> int | None:
    """The only axis that is free, or 1, as the first axis of another input is."""
    if any(isinstance(dim, str) for dim in first_axes):
        found = [axis for axis, dim in enumerate(dims) if isinstance(dim, str)]
    else:
        found = [axis for axis, dim in enumerate(dims) if dim == 1 and 1 in first_axes]
    return found[0] if len(found) == 1 else None
