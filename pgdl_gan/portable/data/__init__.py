"""Examples, pixel encoding, augmentation and the synthetic test set."""
