"""The model gets the user's own data, and the training accuracy equals the one that its own library computes."""

import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_helpers import compute_training_accuracy, generate_noise, prepare_model
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from pgdl_gan import PgdlError
from pgdl_gan.data.datasets import read_dataset

ROW_COUNT = 90
LABEL_SETS = [
    (0, 1),
    (1, 2),
    (-1, 1),
    (False, True),
    (0.0, 1.0),
    ("no", "yes"),
    (1, 2, 3),
    (-1, 0, 1),
    (5, 10**6, 10**7),
]
COLUMN_VALUES = {
    "float64": [0.1, 0.2, 0.1 + 0.2, 0.3],
    "float32": [0.1, 0.2, 0.3, 0.4],
    "float16": [0.1, 0.2, 0.3, 0.4],
    "int64": [2**60, 2**60 + 1, -3, 7],
    "uint8": [0, 1, 200, 255],
    "bool": [False, True],
}
TABLE_COLUMN_VALUES = COLUMN_VALUES | {
    "str": ["m²", "m2", "µg", "μg"],
    "category": ["low", "high", "none"],
    "Int64": [1, 5, 9],
}


def draw_labels(codes, label_set, rng):
    """Return labels that depend on the first two columns of `codes`, with noise and with every class present."""
    indices = (codes[:, 0] + (codes[:, 1] > 0) + (rng.random(len(codes)) < 0.15)) % len(label_set)
    indices[: len(label_set)] = range(len(label_set))
    return np.array(label_set)[indices], indices


def create_stream(kind, x, y):
    if kind == "tf.data":
        return tf.data.Dataset.from_tensor_slices((x, y)).batch(32)
    if kind == "loader":
        return torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 32, shuffle=True, drop_last=True)
    return {"array": (x, y), "lists": (list(x), list(y)), "pairs": list(zip(x, y, strict=True))}[kind]


def fit_one_hot_pipeline(x, y):
    """The pipeline raises for any value that differs in the last bit from a training value."""
    return make_pipeline(OneHotEncoder(), DecisionTreeClassifier(max_depth=4, random_state=0)).fit(x, y)


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**16),
    dataset_kind=st.sampled_from(["array", "lists", "pairs", "tf.data", "loader", "frame", "table", "csv", "sparse"]),
    dtypes=st.lists(st.sampled_from(list(TABLE_COLUMN_VALUES)), min_size=3, max_size=3),
    label_set=st.sampled_from(LABEL_SETS),
    model_kind=st.sampled_from(["estimator", "probabilities", "labels", "one output", "torch", "keras"]),
)
def test_training_accuracy_equals_the_librarys(seed, dataset_kind, dtypes, label_set, model_kind, tmp_path_factory):
    rng = np.random.default_rng(seed)
    is_table, is_network = dataset_kind in ("frame", "table", "csv"), model_kind in ("torch", "keras")
    if is_network or not is_table:
        dtypes = [dtypes[0] if dtypes[0] in COLUMN_VALUES else "float64"] * 3
    if dataset_kind == "sparse" and dtypes[0] == "float16" or dataset_kind == "loader" and dtypes[0] == "float16":
        dtypes = ["float64"] * 3
    codes = np.stack([rng.integers(len(TABLE_COLUMN_VALUES[dtype]), size=ROW_COUNT) for dtype in dtypes], 1)
    columns = (
        pd.Series(TABLE_COLUMN_VALUES[dtype], dtype=dtype)[code] for dtype, code in zip(dtypes, codes.T, strict=True)
    )
    x = pd.DataFrame({name: column.reset_index(drop=True) for name, column in zip("abc", columns, strict=True)})
    y, indices = draw_labels(codes, label_set, rng)
    if dataset_kind == "csv":
        x.assign(label=y).to_csv(data := tmp_path_factory.mktemp("csv") / "train.csv", index=False)
        x = pd.read_csv(data).drop(columns="label")
    elif is_table:
        data = (x, pd.Series(y)) if dataset_kind == "frame" else x.assign(label=y)
    else:
        x = x.to_numpy()
        data = (sparse.csr_matrix(x), y) if dataset_kind == "sparse" else create_stream(dataset_kind, x, y)
    is_one_output = model_kind == "one output" and len(label_set) == 2
    if is_network:
        inputs = np.asarray(x, np.float32)
        # The least-squares fit has no ties between classes, and is good enough to pass the check of the class order.
        kernel = np.linalg.lstsq(
            inputs.astype(float), np.eye(len(label_set))[indices] + rng.normal(size=(ROW_COUNT, len(label_set))) / 99
        )[0].astype("float32")
        if model_kind == "torch":
            model = torch.nn.Linear(3, len(label_set), bias=False).requires_grad_(False)
            model.weight[:] = torch.tensor(kernel.T)
            scores = model(torch.tensor(inputs)).numpy()
        else:
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(len(label_set), use_bias=False)])
            model.set_weights([kernel])
            scores = model(inputs).numpy()
        expected = np.mean(scores.argmax(1) == indices)
    elif dataset_kind == "sparse":
        model = DecisionTreeClassifier(max_depth=3, random_state=0).fit(data[0], y)
        expected = model.score(data[0], y)
    else:
        model = fit_one_hot_pipeline(x, y)
        expected = model.score(x, y)
    if not is_network and model_kind != "estimator":
        function = model.predict if model_kind == "labels" else model.predict_proba
        model = (lambda rows: function(rows)[:, 1]) if is_one_output else function
    assert compute_training_accuracy(model, data) == expected


def create_messy_table(row_count=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "created at": pd.date_range("2020-01-01", periods=row_count, freq="h", tz="UTC"),
            "note": [f"customer {index}" for index in range(row_count)],
            "store": pd.Categorical(rng.integers(250, size=row_count).astype(str)),
            "unit size": pd.Categorical(rng.choice(["m²", "µg", None], row_count), ["µg", "m²", "unused"]),
            "income": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
            "timestamp": 1.7e9 + rng.random(row_count),
            "visits": pd.array(rng.choice([1, 2, None], row_count), "Int64"),
        }
    )
    signal = table["income"].fillna(2) + (table["unit size"] == "m²") + 3 * (table["timestamp"] - 1.7e9 - 0.8)
    return table.set_axis(rng.permutation(row_count)), (signal + rng.normal(size=row_count) > 0).to_numpy() * 1


def test_rows_decode_to_the_original_values_and_dtypes():
    table, labels = create_messy_table()
    dataset = read_dataset((table, labels))
    decoded = dataset.encoding.decode(dataset.examples.get_inputs(slice(None)))
    pd.testing.assert_frame_equal(
        decoded, table.iloc[dataset.examples.source_indices].reset_index(drop=True), check_exact=True
    )
    generated = dataset.encoding.decode(generate_noise(dataset.examples, 200))
    assert generated.dtypes.equals(table.dtypes) and 0 < generated["income"].isna().sum() < 200
    assert all(generated[name].dropna().isin(table[name]).all() for name in table)
    embeddings = np.random.default_rng(0).normal(size=(600, 5))
    dataset = read_dataset((embeddings, labels))
    np.testing.assert_array_equal(
        dataset.encoding.decode(dataset.examples.get_inputs(slice(None))), embeddings[dataset.examples.source_indices]
    )


def test_a_pipeline_with_missing_values_dates_and_many_categories(tmp_path):
    table, labels = create_messy_table()
    transformer = make_column_transformer(
        (OneHotEncoder(), ["store", "unit size"]),
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), ["income", "timestamp"]),
    )
    model = make_pipeline(transformer, LogisticRegression()).fit(table, labels)
    assert compute_training_accuracy(model, (table, labels)) == model.score(table, labels)
    assert compute_training_accuracy(model.predict_proba, (table, labels)) == model.score(table, labels)
    inputs, model_labels = prepare_model(model, (table, labels)).get_training_data()
    pd.testing.assert_frame_equal(inputs, table.reset_index(drop=True))
    np.testing.assert_array_equal(model_labels, labels)
    table.assign(label=labels).to_csv(tmp_path / "train.csv")
    parsed = pd.read_csv(tmp_path / "train.csv", index_col=0).drop(columns="label")
    model.fit(parsed, labels)
    assert compute_training_accuracy(model, tmp_path / "train.csv") == model.score(parsed, labels)
    with pytest.raises(PgdlError, match="takes the column 'income'"):
        compute_training_accuracy(model, (table.drop(columns="income"), labels))
    numeric = table[["income", "timestamp"]]
    with pytest.raises(PgdlError, match=r"^The model failed on .*: Input X contains NaN\. Pass [^\n]*$"):
        compute_training_accuracy(LogisticRegression().fit(numeric.fillna(0), labels), (numeric, labels))


@pytest.mark.parametrize(
    "options", [{}, {"skipinitialspace": True, "keep_default_na": False}, {"skipinitialspace": True, "na_values": "?"}]
)
def test_a_csv_file_is_passed_as_the_model_was_fitted_on_it(options, tmp_path):
    values = np.random.default_rng(0).choice(["m²", "?", "NA", "µg"], (80, 1))
    rows = [f"{index % 3}, {value}, {int(value in '?NA')}" for index, (value,) in enumerate(values)]
    (tmp_path / "train.csv").write_text("\n".join(["age, job, label", *rows]), "utf-8")
    table = pd.read_csv(tmp_path / "train.csv", **options)
    x, y = table.iloc[:, :2], table.iloc[:, 2]
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression()).fit(x, y)
    assert compute_training_accuracy(model, tmp_path / "train.csv") == model.score(x, y) == 1


def test_gradient_boosting_libraries_get_category_columns(tmp_path):
    lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
    table, labels = create_messy_table()
    table = table[["unit size", "income", "visits"]].assign(
        kind=pd.Categorical(np.array(["b", "a"])[labels ^ (np.arange(600) % 5 == 0)])
    )
    table["unit size"] = table["unit size"].cat.rename_categories(["mass", "area", "unused"])
    table.assign(label=labels).to_csv(tmp_path / "train.csv", index=False)
    for model in (
        lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1),
        xgboost.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1),
    ):
        expected = model.fit(table, labels).score(table, labels)
        booster = model.booster_ if hasattr(model, "booster_") else model.get_booster()
        assert compute_training_accuracy(model, (table, labels)) == expected
        assert compute_training_accuracy(booster, (table, labels)) == expected
        assert compute_training_accuracy(model, tmp_path / "train.csv") == expected
        array = table[["income"]].to_numpy()
        assert compute_training_accuracy(model.fit(array, labels), (array, labels)) == model.score(array, labels)


def test_text_pipelines_and_wide_sparse_matrices(tmp_path):
    rng = np.random.default_rng(0)
    words = rng.integers(20_000, size=(300, 30))
    labels = np.where(words[:, 0] % 2 == 0, "ham", "spam")
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=0.3)).fit(texts, labels)
    table = pd.DataFrame({"text": texts, "label": labels})
    table.to_csv(tmp_path / "train.csv", index=False)
    matrix, counts = model[0].transform(texts), [dict.fromkeys(text.split(), 1) for text in texts]
    cases = [(model, (inputs, labels), texts) for inputs in (texts, np.array(texts), table["text"])]
    cases += [(model, data, texts) for data in (table, tmp_path / "train.csv", list(zip(texts, labels, strict=True)))]
    cases += [(model[1], (matrix, labels), matrix), (model[1], (sparse.coo_array(matrix), labels), matrix)]
    cases += [(make_pipeline(DictVectorizer(), clone(model[1])).fit(counts, labels), (counts, labels), counts)]
    with pytest.raises(PgdlError, match=r"raw text.*pass token IDs"):
        compute_training_accuracy(TokenClassifier(), table[:50])
    for estimator, data, inputs in cases:
        assert compute_training_accuracy(estimator, data) == estimator.score(inputs, labels)
        prepared = prepare_model(estimator, data)
        assert not prepared.dataset.can_generate
        assert clone(estimator).fit(*prepared.get_training_data()).score(inputs, labels) == estimator.score(
            inputs, labels
        )


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("label_set", [(0, 1), (1, 2), (-1, 1), (1, 2, 3), ("b", "c", "a")])
def test_onnx_exports_of_scikit_learn_predict_their_label_output(label_set, zipmap):
    import onnxruntime

    skl2onnx, rng = pytest.importorskip("skl2onnx"), np.random.default_rng(0)
    x = rng.normal(size=(120, 4)).astype("float32")
    y = np.array(label_set)[(x[:, 0] + rng.normal(size=120) > 1) + (x[:, 1] > 1) * (len(label_set) - 2)]
    with warnings.catch_warnings(action="ignore"):
        for model in (SVC(C=0.1, probability=True), SVC(), LogisticRegression()):
            graph = skl2onnx.to_onnx(model.fit(x, y), x[:1], options={"zipmap": zipmap})
            session = onnxruntime.InferenceSession(graph.SerializeToString())
            assert compute_training_accuracy(session, (x, y)) == model.score(x, y)
    assert compute_training_accuracy(session, (x, y), output=1) == model.score(x, y) or not zipmap


def test_an_onnx_pipeline_gets_one_input_per_column():
    import onnxruntime

    skl2onnx, rng = pytest.importorskip("skl2onnx"), np.random.default_rng(0)
    table = pd.DataFrame(
        {"unit name": rng.choice(["m²", "µg"], 80), "size": rng.normal(size=80), "count": np.arange(80) % 3}
    )
    y = (table["size"] + (table["unit name"] == "m²") + rng.normal(size=80) > 0) * 1
    transformer = make_column_transformer(
        (OneHotEncoder(), ["unit name"]), (StandardScaler(), ["size"]), (OneHotEncoder(), ["count"])
    )
    model = make_pipeline(transformer, LogisticRegression()).fit(table, y)
    session = onnxruntime.InferenceSession(skl2onnx.to_onnx(model, table[:1]).SerializeToString())
    assert compute_training_accuracy(session, (table, y)) == model.score(table, y)


class TokenClassifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = torch.nn.Embedding(50, 3), torch.nn.Dropout(0.5)

    def forward(self, tokens):
        return self.dropout(self.embedding(tokens)).mean(1)


class MixedClassifier(TokenClassifier):
    def forward(self, tokens, weights):
        return (self.embedding(tokens) * weights[..., None]).mean(1)


@pytest.mark.filterwarnings("ignore")
def test_torch_embeddings_scripts_and_exports():
    torch.manual_seed(0)
    convolutions = torch.nn.Conv2d(3, 3, 8), torch.nn.BatchNorm2d(3), torch.nn.Flatten()
    for module, x in (
        (TokenClassifier(), torch.randint(50, (70, 6))),
        (torch.nn.Sequential(*convolutions), torch.randn(70, 3, 8, 8)),
    ):
        y = module.eval()(x).argmax(1)
        y[:7] = (y[:7] + 1) % 3
        models = [
            torch.jit.trace(module, x[:2]),
            torch.jit.freeze(torch.jit.script(module)),
            torch.export.export(module, (x[:4],)),
            torch.export.export(module, (x[:4],), dynamic_shapes=[{0: torch.export.Dim("batch", max=16)}]).module(),
            torch.jit.script(module).train(),
            module.train(),
        ]
        for model in models:
            assert compute_training_accuracy(model, torch.utils.data.TensorDataset(x, y)) == 0.9
        assert module.training
    inputs, module = (
        {"tokens": torch.randint(50, (70, 6)).to(torch.int16), "weights": torch.rand(70, 6)},
        MixedClassifier(),
    )
    assert (
        compute_training_accuracy(module, (inputs, module(inputs["tokens"].long(), inputs["weights"]).argmax(1))) == 1
    )


def test_keras_inputs_of_text_and_integers():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"color": rng.choice(["red", "blue"], 60), "item": rng.integers(5, size=60) + 2**40})
    inputs = [keras.Input((1,), name="item", dtype="int64"), keras.Input((1,), name="color", dtype="string")]
    features = [
        keras.layers.IntegerLookup(vocabulary=np.arange(5) + 2**40, output_mode="one_hot")(inputs[0]),
        keras.layers.StringLookup(vocabulary=["red", "blue"], output_mode="one_hot")(inputs[1]),
    ]
    dense = keras.layers.Dense(1, "sigmoid")
    model = keras.Model(inputs, dense(keras.layers.Concatenate(dtype="float32")(features)))
    dense.set_weights([np.array([[0, -3, -1, 1, 2, 3, 0, 0, -1.5]]).T, np.zeros(1)])
    labels = np.where(table["item"] - 2**40 >= 2 + (table["color"] == "blue"), 2, 1)
    assert compute_training_accuracy(model, (table, labels)) == 1
    stream = tf.data.Dataset.from_tensor_slices({**table.to_dict("list"), "target": labels}).batch(16)
    assert compute_training_accuracy(model, stream) == 1


def test_a_callable_for_float32_vectors_gets_one_hot_categories():
    table = pd.DataFrame({"color": ["red", "blue"] * 20, "size": np.arange(40.0), "date": pd.Timestamp("2020-01-01")})
    layer = torch.nn.Linear(3, 2, bias=False).requires_grad_(False)
    layer.weight[:] = torch.eye(2, 3)
    for model in (layer, lambda x: layer(torch.from_numpy(x))):
        assert compute_training_accuracy(model, (table, [1, 0] * 20)) == 1
