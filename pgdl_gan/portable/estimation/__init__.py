"""The estimator: a pure function of a synthetic test set and a model's predictions."""
