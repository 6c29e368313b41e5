import itertools
import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import scipy.stats
from helpers import ROOT, assert_fails, create_grid_configs, read_json, run_cli, run_python
from hypothesis import given
from hypothesis import strategies as st

from pgdl_gan import conditional_mutual_information
from pgdl_gan.evaluation.cmi import compute_kendall_tau

SIZES = st.lists(st.integers(2, 3), min_size=3, max_size=3)


def create_case(sizes, seed):
    """With ties in both the gaps and the measure."""
    rng, count = np.random.default_rng(seed), math.prod(sizes)
    gaps = rng.integers(8, size=count) / 8
    configs = create_grid_configs(sizes, gaps, 0 * gaps)
    return dict(zip(configs, (gaps + rng.integers(4, size=count) / 8).tolist(), strict=True)), configs


def compute_cmi_by_definition(measure, configs):
    def compute_entropy(items):
        return -sum(n / len(items) * math.log2(n / len(items)) for n in Counter(items).values())

    scores = []
    for names in itertools.combinations(configs["0"]["hparams"], 2):
        cells = {}
        for a, b in itertools.product(configs, repeat=2):
            key = tuple(configs[m]["hparams"][name]["current_value"] for m in (a, b) for name in names)
            cells.setdefault(key, []).append(
                (configs[a]["metrics"]["train_acc"] > configs[b]["metrics"]["train_acc"], measure[a] > measure[b])
            )
        gap, value = (sum(compute_entropy([pair[i] for pair in cell]) for cell in cells.values()) for i in (0, 1))
        scores.append((gap + value - sum(map(compute_entropy, cells.values()))) / gap if gap else 0)
    return min(scores)


@given(SIZES, st.integers(0, 999))
def test_cmi_follows_the_definition_and_only_the_order(sizes, seed):
    measure, configs = create_case(sizes, seed)
    score = conditional_mutual_information(measure, configs)
    assert score == pytest.approx(compute_cmi_by_definition(measure, configs), abs=1e-9)
    transformed = {f"model_{name}": math.exp(value) for name, value in reversed(measure.items())}
    assert conditional_mutual_information(transformed, configs) == pytest.approx(score)
    assert conditional_mutual_information(dict.fromkeys(measure, 1), configs) == pytest.approx(0, abs=1e-12)
    a, b = np.array([[measure[m], configs[m]["metrics"]["train_acc"]] for m in configs]).T
    assert compute_kendall_tau(a, b) == pytest.approx(scipy.stats.kendalltau(a, b)[0])


def test_a_perfect_measure_scores_one_on_a_thousand_models():
    gaps = np.random.default_rng(0).random(1000)
    configs = create_grid_configs((10, 5, 5, 4, 1), gaps, 0 * gaps)
    assert conditional_mutual_information(dict(zip(configs, gaps, strict=True)), configs) == pytest.approx(1)


def test_real_entries_get_their_published_scores(shared, tmp_path):
    for entry, expected in read_json(shared / "scoring/expected.json").items():
        assert run_cli("score", shared / "scoring", shared / "scoring" / entry, tmp_path).exit_code == 0
        assert read_json(tmp_path / "scores.json")["task_task1_v4_score"] == pytest.approx(expected, abs=1e-9)


@pytest.fixture
def files(tmp_path):
    measure, configs = create_case((2, 2, 3), 1)
    (tmp_path / "ref/t").mkdir(parents=True)
    (tmp_path / "ref/__MACOSX").mkdir()
    (tmp_path / "res").mkdir()

    def run_score(encode=lambda value: json.dumps(value).encode()):
        (tmp_path / "ref/t/model_configs.json").write_bytes(encode(configs))
        (tmp_path / "res/t.predict").write_bytes(encode(measure))
        return run_cli("score", tmp_path / "ref", tmp_path / "res", tmp_path / "out")

    return measure, configs, run_score


def test_the_scoring_program_writes_the_platforms_files_without_tensorflow(files, tmp_path):
    measure, configs, run_score = files
    run_score()
    (tmp_path / "res/metadata").write_text("elapsedTime: 12.5\n")
    _, imports = run_python("-X", "importtime", ROOT / "scoring_program/score.py", tmp_path, tmp_path / "out")
    assert "tensorflow" not in imports and "keras" not in imports
    expected = compute_cmi_by_definition(measure, configs)
    lines = dict(line.split(": ") for line in (tmp_path / "out/scores.txt").read_text().splitlines())
    assert list(lines) == ["task_t_score", "task_average_score", "Duration"] and len(lines["task_t_score"]) == 14
    assert list(map(float, lines.values())) == pytest.approx([expected, 100 * expected, 12.5])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings_and_line_endings_do_not_change_the_score(files, tmp_path, encoding):
    measure, configs, run_score = files
    expected = compute_cmi_by_definition(measure, configs)
    configs["3"]["hparams"]["h0"]["current_value"] = "0.0"
    assert run_score(lambda value: json.dumps(value, indent=1).replace("\n", "\r\n").encode(encoding)).exit_code == 0
    assert read_json(tmp_path / "out/scores.json")["task_t_score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "expected_words"),
    [
        (lambda m, c: m.update({"3": math.nan}), ["t.predict", "model_3 is NaN"]),
        (lambda m, c: m.pop("3"), ["t.predict", "no value for model_3"]),
        (lambda m, c: m.update(model_3=1), ["t.predict", "twice"]),
        (lambda m, c: (m.pop("3"), c.pop("3")), ["model_configs.json", "incomplete", "h2 = 1"]),
        (lambda m, c: c.update({"3": c["6"]}), ["model_configs.json", "same point"]),
        (lambda m, c: c["3"]["metrics"].clear(), ["model_configs.json", "train_acc"]),
    ],
)
def test_an_invalid_file_gives_one_error_and_no_output(files, tmp_path, change, expected_words):
    measure, configs, run_score = files
    change(measure, configs)
    assert_fails(run_score(), *expected_words)
    assert not (tmp_path / "out").exists()


def test_an_unscorable_task_is_excluded_an_exceeded_budget_scores_zero_and_names_are_escaped(files, tmp_path):
    measure, configs, run_score = files
    run_score()
    shutil.copytree(tmp_path / "ref/t", tmp_path / "ref/<b>a:b")
    assert_fails(run_score(), "a:b.predict")
    scores = read_json(tmp_path / "out/scores.json")
    assert scores["task_<b>a_b_score"] == -0.999999
    assert scores["task_average_score"] == pytest.approx(100 * compute_cmi_by_definition(measure, configs))
    assert "<b>" not in (tmp_path / "out/detailed_results.html").read_text()
    (tmp_path / "res/<b>a:b.predict").write_text('{"model_0": "EXCEEDED"}')
    assert run_score().exit_code == 0
    assert read_json(tmp_path / "out/scores.json")["task_average_score"] == 0
