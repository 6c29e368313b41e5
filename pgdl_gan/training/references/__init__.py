"""Reference classifiers, whose accuracy on held-out training examples is known."""
