"""The estimator for tables, with models that can only be called."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from table_data import assert_accurate, create_forest, make_table, oversample

from pgdl_gan import predict_accuracy, rank
from pgdl_gan.portable.data.oversampling import find_origins
from pgdl_gan.portable.data.table_rows import find_fields, find_first_copies, has_chance_duplicates
from pgdl_gan.portable.data.table_sampling import sample_rows
from pgdl_gan.portable.estimation import tables
from pgdl_gan.portable.estimation.table_references import ReferenceProblem, predict_kernel_ridge

pytestmark = pytest.mark.usefixtures("no_training")


@pytest.mark.parametrize("model", [create_forest(), KNeighborsClassifier(1), LogisticRegression()], ids=str)
def test_memorization_is_not_rewarded(model, cache):
    train = make_table(600)
    estimate = predict_accuracy(model.fit(*train).predict_proba, train)
    assert estimate.sources == {"resampled": 1.0} and estimate.training_accuracy == model.score(*train)
    assert_accurate(estimate, model.score(*make_table(5000, seed=1)), 0.04)
    assert not cache.exists()


def test_rank_separates_callables_by_their_disagreement():
    train = make_table(600)
    models = {"a": LogisticRegression(), "b": LogisticRegression(C=2), "1-NN": KNeighborsClassifier(1)}
    table = rank({name: model.fit(*train).predict_proba for name, model in models.items()}, train)
    assert table.set_index("model").tied_with_best.to_dict() == {"a": True, "b": True, "1-NN": False}


def test_forest_on_random_labels_gets_chance_accuracy():
    x, y = make_table(600)[0], np.random.default_rng(5).integers(2, size=600)
    assert_accurate(predict_accuracy(create_forest().fit(x, y).predict_proba, (x, y)), 0.5, 0.05)


@pytest.mark.parametrize("interpolate", [False, True])
def test_forest_on_an_oversampled_table_gets_its_balanced_accuracy(interpolate):
    train = oversample(*make_table(800, offset=-2.5), interpolate=interpolate)
    model = create_forest().fit(*train)
    balanced_accuracy = model.score(*oversample(*make_table(5000, seed=1, offset=-2.5)))
    assert_accurate(predict_accuracy(model.predict_proba, train), balanced_accuracy, 0.06)


def test_per_class_of_a_minority_class():
    train, (x_test, y_test) = make_table(800, offset=-3), make_table(8000, seed=1, offset=-3)
    model = create_forest().fit(*train)
    recall = model.predict(x_test[y_test == 1]).mean()
    assert predict_accuracy(model.predict_proba, train).per_class[1] == pytest.approx(recall, abs=0.1)
    constant = predict_accuracy(lambda x: np.tile([1.0, 0], (len(x), 1)), train)
    assert constant.per_class[1] == 0 and constant.per_class[0] > 0.999


def test_embeddings_with_gaps_among_their_labels():
    rng = np.random.default_rng(0)
    y = rng.integers(20, size=3600)
    x = (0.4 * rng.normal(size=(20, 100))[y] + rng.normal(size=(3600, 100))).astype("float32")
    model = LogisticRegression().fit(x[:600], 2 * y[:600])
    estimate = predict_accuracy(lambda batch: np.eye(40)[model.predict(batch)], (x[:600], 2 * y[:600]))
    assert_accurate(estimate, model.score(x[600:], 2 * y[600:]), 0.1)
    assert list(estimate.per_class) == list(range(0, 40, 2))


def test_interval_allows_for_rows_that_the_references_did_not_see(monkeypatch):
    x = np.random.default_rng(0).normal(size=(4000, 6)).astype("float32")

    def predict_parity(batch):
        return np.eye(2)[(batch[:, :4] > 0).sum(1) % 2]

    monkeypatch.setattr(tables, "MAX_STRUCTURE_ROWS", 200)
    estimate = predict_accuracy(predict_parity, (x, predict_parity(x).argmax(1)))
    assert estimate.high > 0.95 and estimate.verdict == "unresolved"


def test_interval_allows_for_a_model_that_is_stronger_than_the_references():
    """Token indices mean nothing to the references, and the model knows which ones mark class 1."""
    rng = np.random.default_rng(0)
    token_classes, tokens = rng.integers(2, size=2000), rng.integers(2000, size=(4000, 9))
    is_clear = np.abs(token_classes[tokens].sum(1) - 4.5) > 2
    x, y = tokens[is_clear], (token_classes[tokens[is_clear]].sum(1) > 4).astype(int)
    estimate = predict_accuracy(lambda batch: token_classes[batch.astype(int)].mean(1), (x, y))
    assert estimate.high > 0.9 and estimate.verdict == "unresolved" and "stronger" in estimate.reasons[0]


def test_noisy_labels_of_rows_that_repeat_by_chance():
    rng = np.random.default_rng(0)
    values = rng.integers(4, size=(6000, 4))
    x = np.eye(4, dtype="float32")[values].reshape(-1, 16)
    y = (values[:, 0] + values[:, 1] > values[:, 2] + 1) ^ (rng.random(6000) < 0.2)
    model = create_forest().fit(x[:800], y[:800])
    assert_accurate(predict_accuracy(model.predict_proba, (x[:800], y[:800])), model.score(x[800:], y[800:]), 0.04)


@pytest.mark.parametrize("column_count", [1, 3])
def test_smallest_table_with_a_constant_column_and_a_class_of_one_row(column_count):
    x = np.column_stack([np.arange(20) * 1e30, np.ones(20), np.arange(20) % 2])[:, :column_count]
    y = np.r_[np.zeros(10, int), np.ones(9, int), 2]
    estimate = predict_accuracy(lambda batch: np.eye(3)[(batch[:, 0] > 9.5e30).astype(int)], (x, y))
    assert 0.7 < estimate.accuracy <= estimate.training_accuracy == 0.95 and estimate.per_class[2] == 0


def test_samples_are_valid_rows_and_no_copies():
    rows, rng = make_table(300)[0], np.random.RandomState(0)
    assert find_fields(rows).tolist() == [0, 0, 0, 0, 1, 2, 3, 4, 5, 6]
    samples = sample_rows(rows, np.arange(300), False, rng)
    assert (samples[:, :4].sum(1) == 1).all() and all(map(np.all, map(np.isin, samples.T, rows.T)))
    assert find_first_copies([*rows, *samples])[300:].min() >= 300


def test_kernel_ridge_ignores_the_label_of_a_query_parent(monkeypatch):
    monkeypatch.setattr("pgdl_gan.portable.estimation.table_references.RIDGE_PENALTIES", [0.1])
    x, labels = make_table(200)
    rows, flipped = np.concatenate([x, x[:1] + 0.01]).astype(float), np.r_[1 - labels[0], labels[1:]]
    first, second = (
        predict_kernel_ridge(ReferenceProblem(rows, np.r_[np.arange(200), 0], y, np.ones(200)), rows, 0.5)
        for y in (labels, flipped)
    )
    np.testing.assert_allclose(first[[0, 200]], second[[0, 200]], atol=0.01)


def test_chance_duplicates_are_distinguished_from_added_copies():
    rng = np.random.default_rng(0)
    grid = np.indices([4] * 5).reshape(5, -1).T.astype("float32")
    labels = (grid.sum(1) > 10).astype(int)
    drawn, distinct = rng.integers(len(grid), size=700), rng.permutation(len(grid))[:700]
    assert has_chance_duplicates(grid[drawn], labels[drawn])
    assert not has_chance_duplicates(*oversample(grid[distinct], labels[distinct]))
    assert not has_chance_duplicates(grid[np.tile(distinct, 2)], labels[np.tile(distinct, 2)])


def test_interpolated_rows_are_traced_to_original_rows():
    x, y = oversample(*make_table(800, offset=-2.5), interpolate=True)
    order = np.random.default_rng(0).permutation(len(y))
    origins = find_origins(x[order], y[order])
    assert np.mean((origins.weights > 0) == (order < 800)) > 0.98
    assert np.bincount(y[order], origins.weights) == pytest.approx(np.bincount(y))
    assert (origins.weights[origins.indices] > 0).all()


def test_rows_that_are_collinear_by_chance_are_originals():
    grid = np.random.default_rng(0).permutation(np.indices([5] * 4).reshape(4, -1).T).astype("float32")
    assert (find_origins(grid, (grid.sum(1) > 9).astype(int)).weights == 1).all()
