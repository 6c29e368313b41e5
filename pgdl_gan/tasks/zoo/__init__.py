"""Building new tasks: grids of classifiers, trained until they fit, in the competition's layout."""
