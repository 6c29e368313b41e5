"""Dataset readers and preprocessing."""
