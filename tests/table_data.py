"""Synthetic tables for the tests of cross-validation and of the table estimator."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import NearestNeighbors


def make_table(row_count, seed=0, offset=0.0):
    """Return a one-hot category, two counts and four measurements, with noisy labels. `offset` shifts the log odds."""
    rng = np.random.default_rng(seed)
    category, counts = rng.integers(4, size=row_count), rng.poisson(3, (row_count, 2))
    measurements = rng.normal(size=(row_count, 4))
    log_odds = 1.5 * (category % 2 - 0.5) + 0.5 * (counts[:, 0] - counts[:, 1]) + measurements[:, 0] + offset
    x = np.concatenate([np.eye(4)[category], counts, measurements], 1, dtype="float32")
    return x, (log_odds + rng.logistic(size=row_count) > 0).astype(int)


def oversample(x, y, interpolate=False):
    """Balance the classes with copies of class 1 or, as SMOTE does, with points between its near neighbors."""
    rng, minority = np.random.default_rng(0), x[y == 1]
    indices = rng.integers(len(minority), size=len(y) - 2 * len(minority))
    added = minority[indices]
    if interpolate:
        neighbors = NearestNeighbors(n_neighbors=5).fit(minority).kneighbors(return_distance=False)
        partners = minority[neighbors[indices, rng.integers(5, size=len(indices))]]
        added = added + rng.random((len(added), 1), np.float32) * (partners - added)
    return np.concatenate([x, added]), np.concatenate([y, np.ones(len(added), int)])


def create_forest():
    return RandomForestClassifier(30, random_state=0)


def assert_accurate(estimate, test_accuracy, tolerance):
    assert abs(estimate.accuracy - test_accuracy) < tolerance, (test_accuracy, estimate)
    assert estimate.low <= test_accuracy <= estimate.high, (test_accuracy, estimate)
