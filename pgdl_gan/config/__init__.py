"""Recipes, presets, settings and the training plan."""
