"""Scored boxes, and how they overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.samples import LabelledBox

MOST_DETECTIONS = 300


@dataclass(frozen=True)
class Boxes:
    corners: NDArray[Any]
    """A row of left, top, right and bottom for each box."""
    scores: NDArray[Any]
    classes: NDArray[Any]

    @classmethod
    def of_labels(cls, labelled: Sequence[LabelledBox]) -> "Boxes":
        corners = np.array([one["box"] for one in labelled], np.float64).reshape(-1, 4)
        return cls(corners, np.ones(len(labelled)), np.array([one["index"] for one in labelled], np.int64))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: NDArray[Any] | slice) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.classes[chosen])

    def above(self, score: float) -> "Boxes":
        return self[self.scores >= score]

    def best(self, count: int) -> "Boxes":
        """The highest score first."""
        return self[np.argsort(-self.scores, kind="stable")[:count]]

    def overlaps(self, other: "Boxes") -> NDArray[Any]:
        """Intersection over union for each pair, and 0 for two of different classes."""
        ours, theirs = self.corners[:, None], other.corners[None]
        sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
        shared = sides.clip(0).prod(axis=2)
        union = _area(ours) + _area(theirs) - shared
        same_class = self.classes[:, None] == other.classes[None]
        found: NDArray[Any] = same_class * shared / np.maximum(union, 1e-30)
        return found

    def suppressed(self, overlap: float) -> "Boxes":
        """Without those that overlap a better one by more than this. The best must come first."""
        kept: list[int] = []
        left = np.ones(len(self), bool)
        while left.any() and len(kept) < MOST_DETECTIONS:
            kept.append(best := int(left.argmax()))
            left[best] = False
            rivals = np.flatnonzero(left & (self.classes == self.classes[best]))
            left[rivals] = self[best : best + 1].overlaps(self[rivals])[0] <= overlap
        return self[np.array(kept, np.int64)]

    def matches(self, other: "Boxes", overlap: float) -> dict[int, int]:
        """Each box in turn takes the one of `other` that it overlaps most, if any is left."""
        found, overlaps = {}, self.overlaps(other)
        for index, row in enumerate(overlaps):
            if row.max(initial=0) >= overlap:
                found[index] = int(row.argmax())
                overlaps[:, found[index]] = 0
        return found


def _area(corners: NDArray[Any]) -> NDArray[Any]:
    area: NDArray[Any] = (corners[..., 2:] - corners[..., :2]).prod(axis=-1)
    return area
