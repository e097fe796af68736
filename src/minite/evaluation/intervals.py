"""95% confidence intervals for accuracies."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance

_Z = NormalDist().inv_cdf(0.975)


def accuracy_interval(means: Sequence[float], samples: int = 1) -> tuple[float, float]:
    """Wilson's interval, from each problem's mean score over `samples` answers.

    Answers to one problem are alike, so they count as fewer independent trials than there are.
    """
    p, variance = fmean(means), pvariance(means)
    alike = variance / (p * (1 - p)) if 0 < p < 1 else 1.0
    trials = len(means) / min(1.0, max(alike, 1 / samples))
    weight = _Z**2 / trials
    centre = (p + weight / 2) / (1 + weight)
    half = math.sqrt(max(0.0, p * (1 - p)) * weight + weight**2 / 4) / (1 + weight)
    return max(0.0, centre - half), min(1.0, centre + half)


def interval_of_mean(
    accuracies: Sequence[float], intervals: Sequence[tuple[float, float]]
) -> tuple[float, float]:
    """Of the unweighted mean of independent sets: each side's distances add in quadrature."""
    below, above = (
        math.dist(accuracies, ends) / len(accuracies) for ends in zip(*intervals, strict=True)
    )
    return fmean(accuracies) - below, fmean(accuracies) + above
