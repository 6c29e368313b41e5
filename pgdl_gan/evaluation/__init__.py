"""Framework adapters, evaluators and metrics."""
