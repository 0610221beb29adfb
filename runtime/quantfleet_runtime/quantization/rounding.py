"""Rounds weights so that a layer's results change least, which is not each weight to its nearest step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_DAMPING = 0.05
"""Keeps a layer that has seen few rows from trusting their accidents."""
_BLOCK = 64


def learned_steps(steps: NDArray[Any], patches: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers for `steps`, the weights over their scale, with outputs first. `patches` are inputs: by
    group, then by place, then by weight. Each output's largest weight stays, and so does its scale."""
    groups, _, width = patches.shape
    products = (patches.transpose(0, 2, 1) @ patches).astype(np.float64)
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
