"""Fits the image estimator's coefficients on the kept corpus, and scores them on pools that they were not fitted on.

    python benchmarks/fit_estimator.py [--held-out]

The point estimate's coefficients minimize the absolute errors, with each pool weighted by the root of its size. The
interval's are fitted to the errors with each dataset left out. `--held-out` also scores the pools that no fit or design
choice used.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from corpus_records import RECORDS_DIRECTORY, PoolRecord, load_record
from scipy.optimize import minimize

from pgdl_gan.cli.tables import print_table
from pgdl_gan.evaluation.cmi import compute_cmi
from pgdl_gan.portable.estimate import Estimate
from pgdl_gan.portable.estimation.coefficients import COEFFICIENTS, Coefficients
from pgdl_gan.portable.estimation.estimator import compute_estimate
from pgdl_gan.portable.estimation.probit import probit
from pgdl_gan.portable.estimation.readings import Readings, combine_readings, compute_bias_width
from pgdl_gan.portable.estimation.terms import ClassGroup, compute_class_shift, split_class_groups

BOUNDS = {
    "extrapolation_power": (0, 1),
    "prior_lead": (0.05, 1),
    "augmented_retention": (0, 0.4),
    "mirror_retention": (0, 0.3),
    "mirror_weight": (0, 20),
}
WIDTHS = ("base_width", "disagreement_width", "sample_shift_width", "class_shift_width")
COVERAGE = 0.95
MIN_CMI_MODELS = 32


class Case(NamedTuple):
    """One model."""

    record: PoolRecord
    position: int
    groups: list[ClassGroup]
    class_shift: float

    @property
    def test_accuracy(self) -> float:
        return float(self.record.truth["test_accuracy"][self.position])

    def estimate(self, coefficients: Coefficients) -> Estimate:
        return compute_estimate(self.record.meta, self.record.predictions[self.position], coefficients)


Selector = Callable[[Case], str]
SELECTORS: dict[str, Selector] = {
    "dataset": lambda case: case.record.meta["dataset"],
    "family": lambda case: case.record.meta["families"][case.position],
}


def get_pool_indices(cases: Sequence[Case]) -> tuple[np.ndarray, np.ndarray]:
    """Return each case's pool index, and weights whose total in a pool is proportional to the root of its size."""
    _, indices, sizes = np.unique([case.record.name for case in cases], return_inverse=True, return_counts=True)
    return indices, 1 / np.sqrt(sizes[indices]) / np.sqrt(sizes).sum()


def fit_point_coefficients(cases: Sequence[Case]) -> Coefficients:
    """Minimize the errors plus their deviations from each pool's mean error, which are what misranks a pool."""
    owners, groups = zip(*((index, group) for index, case in enumerate(cases) for group in case.groups), strict=True)
    accuracies = {name: np.array([group.terms[name].accuracy for group in groups]) for name in groups[0].terms}
    fractions, chances = np.array([(group.fraction, group.chance) for group in groups]).T
    truth, (pools, weights) = np.array([case.test_accuracy for case in cases]), get_pool_indices(cases)

    def create_coefficients(values: np.ndarray) -> Coefficients:
        return COEFFICIENTS._replace(**dict(zip(BOUNDS, values.tolist(), strict=True)))

    def compute_loss(values: np.ndarray) -> float:
        readings = combine_readings(accuracies, chances, create_coefficients(values))
        errors = np.bincount(owners, fractions * readings.accuracy) - truth
        pool_means = np.bincount(pools, errors) / np.bincount(pools)
        return float(weights @ np.abs(errors) + np.abs(errors - pool_means[pools]).mean())

    bounds = np.array(list(BOUNDS.values()))
    simplex = np.vstack([bounds.mean(1), bounds.mean(1) - np.diag(np.ptp(bounds, 1)) / 4])
    options = {"initial_simplex": simplex, "adaptive": True, "xatol": 0.01, "fatol": 1e-6}
    return create_coefficients(
        minimize(compute_loss, simplex[0], method="Nelder-Mead", bounds=bounds, options=options).x
    )


def fit_widths(cases: Sequence[Case], estimates: Sequence[Estimate]) -> dict[str, float]:
    """Minimize the quantile loss of the half-widths against the errors of `estimates`, in probits."""
    truth, weights = probit([case.test_accuracy for case in cases]), get_pool_indices(cases)[1]
    accuracies, errors, sample_accuracies = np.array(
        [(estimate.accuracy, estimate.standard_error, estimate.by_source["gan"]) for estimate in estimates]
    ).T
    names = set.intersection(*(set(estimate.by_source) for estimate in estimates))
    readings = Readings(accuracies, {name: [estimate.by_source[name] for estimate in estimates] for name in names}, {})
    class_shifts = np.array([case.class_shift for case in cases])
    noise_widths = probit(accuracies + 1.96 * errors) - probit(accuracies)

    def compute_loss(values: np.ndarray) -> float:
        coefficients = COEFFICIENTS._replace(**dict(zip(WIDTHS, values, strict=True)))
        widths = np.hypot(compute_bias_width(readings, sample_accuracies, class_shifts, coefficients), noise_widths)
        excess = np.abs(probit(accuracies) - truth) - widths
        return float(weights @ np.maximum(COVERAGE * excess, (COVERAGE - 1) * excess))

    values = np.abs(minimize(compute_loss, [0.05, 0.5, 0.1, 0.2], method="Nelder-Mead").x)
    plain_width = np.quantile(
        np.abs(probit(sample_accuracies) - truth), COVERAGE, method="inverted_cdf", weights=weights
    )
    return dict(zip((*WIDTHS, "plain_width"), (*values.tolist(), float(plain_width)), strict=True))


def fit_coefficients(cases: Sequence[Case]) -> Coefficients:
    select, left_out = SELECTORS["dataset"], {}
    for dataset in sorted(set(map(select, cases))):
        left_out[dataset] = fit_point_coefficients([case for case in cases if select(case) != dataset])
    widths = fit_widths(cases, [case.estimate(left_out[select(case)]) for case in cases])
    return fit_point_coefficients(cases)._replace(**widths)


def cross_validate(cases: Sequence[Case], select: Selector) -> list[Estimate]:
    """Return each case's estimate, with all coefficients fitted without the cases that share its `select` value."""
    fits = {key: fit_coefficients([case for case in cases if select(case) != key]) for key in set(map(select, cases))}
    return [case.estimate(fits[select(case)]) for case in cases]


def print_scores(title: str, cases: Sequence[Case], estimates: Sequence[Estimate]) -> None:
    truth, names = np.array([case.test_accuracy for case in cases]), np.array([case.record.name for case in cases])
    accuracies, lows, highs, gaps, sample_accuracies = np.array(
        [(estimate.accuracy, *estimate.interval, estimate.gap, estimate.by_source["gan"]) for estimate in estimates]
    ).T
    rows, records = [], {case.record.name: case.record for case in cases}
    for name in [*records, "all"]:
        mask = (names == name) | (name == "all")
        errors, held_count = (accuracies - truth)[mask], np.sum(((lows <= truth) & (truth <= highs))[mask])
        cmi_cells = ["", ""]
        if name in records and mask.sum() >= MIN_CMI_MODELS:
            known = records[name].truth
            measures = gaps[mask], (gaps + accuracies - sample_accuracies)[mask]
            cmi_cells = [f"{100 * compute_cmi(values, known['gaps'], known['grid']):.1f}" for values in measures]
        rows.append(
            [
                name,
                f"{truth[mask].min():.3f} to {truth[mask].max():.3f}",
                f"{np.abs(errors).mean():.3f}",
                f"{errors.mean():+.3f}",
                f"{held_count} of {mask.sum()}",
                f"{np.median((highs - lows)[mask]) / 2:.3f}",
                cmi_cells[0],
                f"{np.abs(sample_accuracies - truth)[mask].mean():.3f}",
                cmi_cells[1],
            ]
        )
    print(f"\n{title}")
    print_table(["Pool", "Test accuracy", "Error", "Bias", "Held", "Half-width", "CMI", "GAN error", "GAN CMI"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=Path, default=RECORDS_DIRECTORY)
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    all_cases = [
        Case(record, position, split_class_groups(predictions), compute_class_shift(predictions))
        for record in map(load_record, sorted(options.records.glob("*.npz")))
        for position, predictions in enumerate(record.predictions)
    ]
    cases = [case for case in all_cases if not case.record.meta["is_held_out"]]
    print(*(f"{name} = {value:.3f}" for name, value in fit_coefficients(cases)._asdict().items()), sep="\n")
    for name, select in SELECTORS.items():
        print_scores(f"With each {name} left out", cases, cross_validate(cases, select))
    if options.held_out:
        cases = [case for case in all_cases if case.record.meta["is_held_out"]]
        print_scores(
            "Held-out pools, with the package's coefficients", cases, [case.estimate(COEFFICIENTS) for case in cases]
        )


if __name__ == "__main__":
    main()
