"""Models that can be refitted are cross-validated, unless a refit would not stand for them."""

import itertools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from table_data import assert_accurate, create_forest, make_table, oversample

from pgdl_gan import PgdlError, predict_accuracy, rank
from pgdl_gan.evaluation import cross_validation

pytestmark = [
    pytest.mark.usefixtures("no_training"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

CROSS_VALIDATED = {"cross-validation": 1.0}


def test_forest_is_cross_validated_reproducibly_and_left_unchanged(cache):
    train, test = make_table(1000), make_table(5000, seed=1)
    model = RandomForestClassifier(30).fit(*train)
    state = pickle.dumps(model)
    estimate = predict_accuracy(model, train)
    assert estimate.sources == CROSS_VALIDATED and estimate.training_accuracy == model.score(*train)
    assert_accurate(estimate, model.score(*test), 0.04)
    assert predict_accuracy(model, train) == estimate
    assert pickle.dumps(model) == state and not cache.exists()


def test_cross_validation_does_not_import_tensorflow():
    program = (
        "import sys, pgdl_gan, sklearn.datasets, sklearn.tree\n"
        "data = sklearn.datasets.load_wine(return_X_y=True)\n"
        "estimate = pgdl_gan.predict_accuracy(sklearn.tree.DecisionTreeClassifier().fit(*data), data)\n"
        "assert 'cross-validation' in estimate.sources and not {'tensorflow', 'keras'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_random_labels_give_chance_accuracy():
    x, y = make_table(1000)[0], np.random.default_rng(5).integers(2, size=1000)
    assert_accurate(predict_accuracy(create_forest().fit(x, y), (x, y)), 0.5, 0.05)


@pytest.mark.parametrize("interpolate", [False, True])
def test_oversampled_rows_are_held_out_with_their_originals(interpolate):
    train = oversample(*make_table(1000, offset=-2.5), interpolate=interpolate)
    model = create_forest().fit(*train)
    estimate = predict_accuracy(model, train)
    assert estimate.sources == CROSS_VALIDATED
    assert_accurate(estimate, model.score(*oversample(*make_table(5000, seed=1, offset=-2.5))), 0.05)


def test_chance_duplicates_are_not_held_out_together():
    """The labels follow a lookup table, so a row is predictable only from its duplicates."""
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=(1000, 3))
    y = rng.integers(2, size=(4, 4, 4))[tuple(x.T)]
    assert predict_accuracy(DecisionTreeClassifier().fit(x, y), (x, y)).accuracy > 0.98


def test_per_class_is_the_held_out_recall():
    train, (x_test, y_test) = make_table(1500, offset=-3), make_table(8000, seed=1, offset=-3)
    model = create_forest().fit(*train)
    recall = model.predict(x_test[y_test == 1]).mean()
    assert predict_accuracy(model, train).per_class[1] == pytest.approx(recall, abs=0.1)
    assert predict_accuracy(LogisticRegression(C=1e-5).fit(*train), train).per_class[1] == 0


class FixedClassifier(ClassifierMixin, BaseEstimator):
    """Wraps a function that is fitted already, which `clone` passes on as it is."""

    def __init__(self, function):
        self.function = function

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, x):
        return self.function(x)


def fit_fixed_classifier(x, y):
    forest = create_forest().fit(x, y)
    return FixedClassifier(lambda batch: forest.predict(batch)).fit(x, y)


@pytest.mark.parametrize(
    ("fit_model", "cause"),
    [
        (lambda *_: KNeighborsClassifier(1).fit(*make_table(30, seed=2)), "other data"),
        (lambda x, y: LogisticRegression().fit(x, y, sample_weight=1 + 20 * y), "sample weights"),
        (lambda x, y: MLPClassifier([16], random_state=0).partial_fit(x, y, classes=[0, 1]), "early stopping"),
        (lambda x, y: CalibratedClassifierCV(FrozenEstimator(create_forest().fit(x, y))).fit(x, y), "frozen"),
        (lambda x, y: FrozenEstimator(create_forest().fit(x, y)), "frozen"),
        (lambda x, y: create_forest().fit(x, y).set_params(criterion="unknown"), "refitting it failed"),
        (fit_fixed_classifier, "ignore its data"),
    ],
)
def test_model_that_refits_differently_gets_the_table_estimator(fit_model, cause):
    train = make_table(600)
    model = fit_model(*train)
    estimate = predict_accuracy(model, train)
    assert estimate.sources == {"resampled": 1.0} and cause in estimate.reasons[0]
    assert_accurate(estimate, model.score(*make_table(5000, seed=1)), 0.05)


def test_budget_limits_the_number_of_folds(monkeypatch):
    train, clock = make_table(600), itertools.count(0, 10)
    model = LogisticRegression().fit(*train)
    complete = predict_accuracy(model, train)
    monkeypatch.setattr(cross_validation, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    partial = predict_accuracy(model, train, budget=55)
    assert partial.sources == CROSS_VALIDATED and "`budget`" in partial.reasons[0]
    assert partial.standard_error > 1.3 * complete.standard_error


def test_rank_pairs_the_folds():
    train = make_table(1000)
    models = {"a": LogisticRegression(), "b": LogisticRegression(C=2), "1-NN": KNeighborsClassifier(1)}
    table = rank({name: model.fit(*train) for name, model in models.items()}, train).set_index("model")
    assert table.tied_with_best.to_dict() == {"a": True, "b": True, "1-NN": False}
    a, b = (predict_accuracy(models[name], train) for name in "ab")
    assert table["by_cross-validation"]["a"] == a.accuracy
    assert np.linalg.norm(np.subtract(a.folds, b.folds)) < a.standard_error / 3


def test_unknown_recipe_and_tiny_dataset_are_rejected():
    x, y = make_table(100)
    model = LogisticRegression().fit(x, y)
    with pytest.raises(PgdlError, match="nonexistent"):
        predict_accuracy(model, (x, y), recipe="nonexistent")
    with pytest.raises(PgdlError, match="at least 20"):
        predict_accuracy(model, (x[:10], y[:10]))


def make_texts(count, seed):
    """Return texts of eight words, whose distribution depends on the label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    word_indices = rng.integers(300, size=(count, 8)) + 40 * labels[:, None]
    return [" ".join(f"word{index}" for index in row) for row in word_indices], np.array(["ham", "spam"])[labels]


def test_text_pipeline_with_duplicate_texts():
    texts, labels = make_texts(1500, 0)
    train = texts * 2, np.tile(labels, 2)
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)).fit(*train)
    assert_accurate(predict_accuracy(model, train), model.score(*make_texts(3000, 1)), 0.05)
    with pytest.raises(PgdlError, match=r"raw text.*other data"):
        predict_accuracy(model, make_texts(500, 2))
