"""All that runs in the competition's image, on Python 3.6 with TensorFlow 2.2. It imports nothing from outside."""
