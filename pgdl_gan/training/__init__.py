"""Losses, augmentation, the training loop, and an adapter for each backend."""
