"""Sample sources, quality metrics and construction of a synthetic test set."""
