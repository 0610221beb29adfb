"""Rounds weights so that a layer's results change least, which is not each weight to its nearest step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_DAMPING = 0.05
"""Keeps a layer that has seen few rows from trusting their accidents."""
_BLOCK = 64


def patches_of(
    row: NDArray[Any],
    kernel: Sequence[int],
    dilations: Sequence[int] | None,
    groups: int,
    count: int,
    random: np.random.Generator,
) -> NDArray[Any]:
    """What a layer's weights multiply at up to `count` places: by group, then by place, then by weight."""
    dilations = dilations or [1] * len(kernel)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    taps: tuple[Any, ...] = (..., *(slice(None, None, dilation) for dilation in dilations))
    # Neighbors go together alike at every place, so the layer's own strides and padding matter little.
    padded = np.pad(row, [(0, 0), (0, 0), *((span // 2, span // 2) for span in spans)])
    windows = sliding_window_view(padded, spans, axis=tuple(range(2, row.ndim)))
    windows = np.moveaxis(windows[taps], 1, row.ndim - 1)
    places = windows.shape[: row.ndim - 1]
    chosen = random.permutation(int(np.prod(places)))[:count]
    found = windows[np.unravel_index(chosen, places)].reshape(len(chosen), groups, -1)
    return np.ascontiguousarray(found.transpose(1, 0, 2))


def products_of(patches: NDArray[Any]) -> NDArray[Any]:
    """How each group's inputs go together. Those of several rows add up."""
    found: NDArray[Any] = patches.transpose(0, 2, 1) @ patches
    return found


def learned_steps(steps: NDArray[Any], products: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers for `steps`, the weights over their scale, with outputs first. Each output's largest
    weight stays, and so does its scale."""
    groups, _, width = products.shape
    products = products.astype(np.float64)
    power = np.diagonal(products, axis1=1, axis2=2)
    # The weights of the strongest inputs go first, while many others can still make up for them.
    order = np.argsort(-power.sum(axis=0), kind="stable")
    damping = _DAMPING * power.mean(axis=1) + 1e-12
    products = products[:, order][:, :, order] + damping[:, None, None] * np.eye(width)
    spread = np.linalg.cholesky(np.linalg.inv(products))
    spread = (spread / np.diagonal(spread, axis1=1, axis2=2)[:, None]).astype(np.float32)

    left = np.ascontiguousarray(steps.reshape(groups, -1, width)[:, :, order].transpose(0, 2, 1))
    whole = np.rint(left)
    limit = np.abs(whole).max(axis=1)
    pinned = np.abs(left).argmax(axis=1)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        for at in range(start, stop):
            whole[:, at] = np.where(pinned == at, whole[:, at], np.rint(left[:, at]).clip(-limit, limit))
            left[:, at] -= whole[:, at]
            left[:, at + 1 : stop] -= spread[:, at + 1 : stop, at, None] * left[:, at, None]
        left[:, stop:] -= spread[:, stop:, start:stop] @ left[:, start:stop]
    found: NDArray[Any] = whole[:, np.argsort(order)].transpose(0, 2, 1).reshape(steps.shape)
    return found
