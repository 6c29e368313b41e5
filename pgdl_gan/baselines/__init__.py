"""Published generalization measures."""
