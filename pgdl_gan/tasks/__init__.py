"""Pools of classifiers: the competition's layout, DEMOGEN, and the zoo."""
