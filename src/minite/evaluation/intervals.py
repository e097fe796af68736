"""95% confidence intervals for accuracies and mean rewards."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance, stdev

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


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's interval, from each problem's mean reward. One problem gives none."""
    count, mean = len(values), fmean(values)
    if count < 2:
        return math.nan, math.nan
    half = _student_quantile(count - 1) * stdev(values) / math.sqrt(count)
    return mean - half, mean + half


def _student_quantile(freedom: int) -> float:
    """At 97.5%. From three degrees of freedom on, Fisher's expansion is within 1%."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    expansion = sum(term / freedom**power for power, term in enumerate(terms))
    return {1: 12.706, 2: 4.303}.get(freedom, expansion)


def interval_of_mean(
    accuracies: Sequence[float], intervals: Sequence[tuple[float, float]]
) -> tuple[float, float]:
    """Of the unweighted mean of independent sets: each side's distances add in quadrature."""
    below, above = (
        math.dist(accuracies, ends) / len(accuracies) for ends in zip(*intervals, strict=True)
    )
    return fmean(accuracies) - below, fmean(accuracies) + above
