"""Batched forward passes of the evaluated model."""
