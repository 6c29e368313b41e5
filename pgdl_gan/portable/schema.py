"""Names that are stored in cache entries, exports and bundles. Changing one needs a new format and a migration.

Recipes, plans, pixel maps and quality metrics are stored by the names of their fields, which are fixed likewise.
"""

FORMAT_VERSION = 3
"""1 (0.3.0) and 2 (0.6.0) also stored augmented training examples. 2 stored the references' predictions too."""

TEST_SET_FILE = "evidence.npz"
FORMAT1_TEST_SET_FILE = "set.npz"
FEATURE_EXTRACTOR = "judge"
"""Its key in `references` and `reports`."""

GAN, FLOW, IMPORTED = GENERATED_SOURCES = ("gan", "flow", "imported")
SAMPLE_ARRAYS = {"codes": "codes", "labels": "labels"}
"""For each field of `Samples`, the suffix of the array `<source>.<suffix>`."""
FORMAT1_SAMPLE_ARRAYS = {"codes": "content", "labels": "labels"}
SAMPLE_CHUNK = "{source}.answered-{start}"
"""A file of samples in an unfinished entry."""

ESTIMATOR_METADATA_KEYS = ("pixels", "classes", "examples", "relabel", "symmetry")

BUNDLE_OPTIONS_FILE = "bundle.json"
BUNDLE_SETS_DIRECTORY = "sets"
BUNDLE_METADATA_FILE = "meta.json"
