"""Changes of coordinates that take away scale, correlation, bounds and heavy tails."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit

from bayesdsl.numerics.arrays import HostArray


@dataclass(frozen=True)
class Warp:
    """A monotone function of (x - `origin`) / `unit`. Beyond a bound it is NaN."""

    kind: Literal["linear", "asinh", "log", "logit"]
    origin: float
    unit: float

    def forward(self, x: HostArray) -> tuple[HostArray, HostArray]:
        """The image, and the log of the slope."""
        u, log_unit = (x - self.origin) / self.unit, np.log(abs(self.unit))
        if self.kind == "asinh":
            return np.arcsinh(u), -np.log(np.hypot(1, u)) - log_unit
        if self.kind == "log":
            return np.log(u), -np.log(u) - log_unit
        if self.kind == "logit":
            return np.log(u) - np.log1p(-u), -np.log(u) - np.log1p(-u) - log_unit
        return u, np.full(u.shape, -log_unit)

    def back(self, y: HostArray) -> HostArray:
        inverse = {"linear": np.positive, "asinh": np.sinh, "log": np.exp, "logit": expit}[self.kind]
        return np.asarray(self.origin + self.unit * inverse(y))


def linear_warp(x: HostArray) -> Warp:
    low, middle, high = np.quantile(x, [0.1, 0.5, 0.9])
    return Warp("linear", middle, high - low or np.ptp(x))


def normalising_warp(x: HostArray) -> Warp:
    """The warp under which `x` is most like a normal sample."""
    plain, ordered = linear_warp(x), np.unique(x)
    rank = min(5, len(ordered) - 1)
    # A bound lies a few gaps beyond the last draw.
    low, high = 2 * ordered[0] - ordered[rank], 2 * ordered[-1] - ordered[-1 - rank]
    warps = [plain, Warp("log", low, plain.unit), Warp("log", high, -plain.unit), Warp("logit", low, high - low)]
    warps += [Warp("asinh", plain.origin, plain.unit / 3**power) for power in range(6)]

    def misfit(warp: Warp) -> float:
        y, log_slope = warp.forward(x)
        return float(np.nan_to_num(np.log(y.std()) - log_slope.mean(), nan=np.inf)) + 0.01 * (warp is not plain)

    return min(warps, key=misfit)


@dataclass(frozen=True, eq=False)
class Chart:
    """A warp for each scalar, and then a linear map that leaves the bulk of the draws round."""

    warps: tuple[Warp, ...]
    centre: HostArray
    root: HostArray  # of the scatter

    @classmethod
    def of(cls, points: HostArray, warps: tuple[Warp, ...]) -> "Chart":
        warped = np.column_stack([warp.forward(x)[0] for warp, x in zip(warps, points.T, strict=True)])
        centre, root = np.median(warped, axis=0), np.eye(len(warps))
        for _ in range(20):  # the scatter of a Cauchy fit, which far draws cannot sway
            z = np.linalg.solve(root, (warped - centre).T).T
            weights = (1 + len(warps)) / (1 + (z**2).sum(axis=1))
            centre = weights @ warped / weights.sum()
            root = root @ np.linalg.cholesky((z.T * weights) @ z / len(z) + 1e-12 * np.eye(len(warps)))
        return cls(warps, centre, root)

    def forward(self, points: HostArray) -> tuple[HostArray, HostArray]:
        """The images, and the log of the Jacobian determinant."""
        warped, log_slopes = zip(*(warp.forward(x) for warp, x in zip(self.warps, points.T, strict=True)), strict=True)
        z = (np.column_stack(warped) - self.centre) @ np.linalg.inv(self.root).T
        return z, np.sum(log_slopes, axis=0) - np.log(self.root.diagonal()).sum()

    def back(self, z: HostArray) -> HostArray:
        warped = z @ self.root.T + self.centre
        return np.column_stack([warp.back(y) for warp, y in zip(self.warps, warped.T, strict=True)])
