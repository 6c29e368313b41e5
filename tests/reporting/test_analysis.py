import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
from helpers import ROOT, assert_fails, create_grid_configs, read_json, run_cli, run_python

from pgdl_gan import Calibration, PgdlError, conditional_mutual_information, outputs
from pgdl_gan.distances import compute_frechet_distance
from pgdl_gan.reporting.html_report import write_report
from pgdl_gan.reporting.tables import read_model_table
from pgdl_gan.reporting.task_report import TaskReport
from pgdl_gan.tasks.ground_truth import parse_ground_truth

RNG = np.random.default_rng(0)
CLEAN_CSV = "model,synthetic_accuracy,test_accuracy\n=a,0.5,0.61\nb,0.625,0.7\nc,0.75,0.84\nd,0.8,0.9\n"


def test_calibration_statistics_and_a_round_trip(tmp_path):
    x = RNG.uniform(0.5, 0.9, 30)
    y = 0.8 * x + 0.15 + 0.02 * RNG.normal(size=30)
    fit, line = Calibration.fit(x, y), scipy.stats.linregress(x, y)
    assert (*fit.slopes, fit.intercept) == pytest.approx((line.slope, line.intercept))
    assert fit.adjusted_r2 == pytest.approx(1 - (1 - line.rvalue**2) * 29 / 28)
    assert fit.identity_r2 == pytest.approx(1 - np.mean((y - x) ** 2) / y.var())
    assert line.rvalue**2 - 0.03 < fit.ten_fold_r2 < line.rvalue**2
    fit.save(tmp_path / "fit.json")
    assert Calibration.load(tmp_path / "fit.json")([0.5]) == pytest.approx(line.intercept + line.slope / 2)
    with pytest.raises(PgdlError, match="more than 21 models"):
        Calibration.fit(RNG.random((12, 20)), RNG.random(12))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        "Results, May\n\n" + CLEAN_CSV.replace(",", "\t") + "\t\t\n",
        CLEAN_CSV.replace("synthetic_accuracy", " Synthetic Accuracy ").replace("0.625", "62.5%"),
    ],
)
def test_a_csv_as_spreadsheets_save_it_reads_the_same(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_model_table(tmp_path / "a.csv", True).values.tolist() == [
        ["=a", 0.5, 0.61],
        ["b", 0.625, 0.7],
        ["c", 0.75, 0.84],
        ["d", 0.8, 0.9],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("0.7\n", "70\n", "line 3"), ("0.7\n", "0,7\n", "more cells"), ("test_", "", "test_accuracy")],
)
def test_an_ambiguous_csv_is_refused(old, new, message, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN_CSV.replace(old, new))
    assert_fails(run_cli("calibrate", tmp_path / "a.csv", "--out", tmp_path / "out"), "a.csv", message)


def test_a_calibration_from_a_task_applies_to_a_csv(cached_task, tmp_path, no_training):
    output_directory = tmp_path / "out"
    assert "10-fold" in run_cli("calibrate", cached_task, "--out", output_directory).output
    calibration_path = output_directory / "blobs.synthetic.calibration.json"
    assert read_json(calibration_path)["adjusted_r2"] > 0.8
    (tmp_path / "new.csv").write_text(CLEAN_CSV)
    assert (
        run_cli("calibrate", tmp_path / "new.csv", "--apply", calibration_path, "--out", output_directory).exit_code
        == 0
    )
    table = pd.read_csv(output_directory / "new.synthetic.applied.csv")
    assert table["model"][0] == "'=a"
    assert table["predicted_test_accuracy"][0] == pytest.approx(Calibration.load(calibration_path)([0.5])[0])


def test_a_calibration_of_another_estimator_is_refused_with_the_refit_command(
    cached_task, tmp_path, monkeypatch, no_training
):
    shutil.unpack_archive(ROOT / "tests/cli/release_0_6_0_output.zip", tmp_path / "my fit")
    path = tmp_path / "my fit/blobs.synthetic.calibration.json"
    command = "calibrate", cached_task, "--apply", path, "--out", tmp_path / "out"
    assert_fails(run_cli(*command), path, "0.6.0", f"pgdl-gan calibrate DATA --out '{tmp_path}/my fit'")
    fit = Calibration.fit([0.5, 0.6, 0.7, 0.8], [0.6, 0.7, 0.85, 0.9])
    replace(fit, relabel=False).save(path)
    assert_fails(run_cli(*command), "relabel=False", "pgdl-gan calibrate")
    replace(fit, measure="qrt+log").save(tmp_path / "margins.json")
    monkeypatch.setattr("pgdl_gan.evaluation.calibration.ESTIMATOR_VERSION", "another")
    with pytest.raises(PgdlError, match="another estimator"):
        Calibration.load(path)
    assert Calibration.load(tmp_path / "margins.json").slopes == fit.slopes


def test_the_report_shows_the_row_that_gives_the_score_when_a_hyperparameter_is_constant(tmp_path):
    rng = np.random.default_rng(0)
    gaps = np.repeat([0.1, 0.3], 4) + 0.1 * rng.random(8)
    values = gaps - 0.4 * np.isin(np.arange(8), [2, 3, 6, 7])
    configs = create_grid_configs((2, 2, 2, 1), gaps, 0 * gaps)
    results = {f"model_{name}": {"value": value, "seconds": 1} for name, value in zip(configs, values, strict=True)}
    report = TaskReport("task", "a baseline", results, 0)
    report.add_ground_truth(parse_ground_truth(configs, "configs"))
    write_report(tmp_path, [report])
    rows = re.findall(r"<tr><td>(h[^<]*)</td><td>([\d.]+)</td><td>([^<]*)", (tmp_path / "report.html").read_text())
    score = 100 * conditional_mutual_information(dict(zip(configs, values, strict=True)), configs)
    assert len(rows) == 6 and " and " not in rows[0][0] and rows[0][1:] == (f"{score:.1f}", "the task&#39;s score")


def test_the_report_shows_estimates_that_have_no_synthetic_test_set(tmp_path):
    result = {"accuracy": 0.8, "low": 0.7, "high": 0.9, "training_accuracy": 1.0, "value": 0.2, "verdict": "rough"}
    result |= {"reasons": [], "standard_error": 0.1, "folds": [0.1]}
    results = {
        name: result | {"sources": {name: 1}, "by_source": {"one": 0.8, "other": 0.7}} for name in ("one", "other")
    }
    write_report(tmp_path, [TaskReport("table", "synthetic", results, 0)])
    page = (tmp_path / "report.html").read_text()
    assert "0.700 to 0.900" in page and "<td>other</td><td>0.50</td>" in page


def test_frechet_distance_matches_the_formula_and_handles_singular_covariances():
    a, b = RNG.normal(size=(200, 5)) @ RNG.normal(size=(5, 5)), RNG.normal(1, 2, (300, 5))
    first, second = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(
        first + second - 2 * scipy.linalg.sqrtm(first @ second).real
    )
    assert compute_frechet_distance(a, b) == pytest.approx(expected)
    assert compute_frechet_distance(np.pad(a, ((0, 0), (0, 400))), np.pad(b, ((0, 0), (0, 400)))) == pytest.approx(
        expected
    )
    assert compute_frechet_distance(a[:2], a[:2]) == pytest.approx(0, abs=1e-9)
    assert compute_frechet_distance(a[:1], b[:1]) == pytest.approx(((a[0] - b[0]) ** 2).sum())


def test_the_report_adds_frechet_ratios_on_request(cached_task, tmp_path, monkeypatch, no_training):
    monkeypatch.setattr("pgdl_gan.evaluation.frechet.WELL_TRAINED_ACCURACY", 0.7)
    assert run_cli("report", cached_task, "--out", tmp_path / "out", "--frechet").exit_code == 0
    distances = read_json(tmp_path / "out/results/blobs.frechet.json")["models"]["model_0"]
    assert min(distances[key] for key in ("synthetic_test", "train_test", "synthetic_train")) > 0
    assert re.search(
        r"d\(train, test\) is below 1 for \d of the [1-8] classifiers", (tmp_path / "out/report.html").read_text()
    )


def test_compare_tabulates_and_reuses_results(cached_task, trained, tmp_path, monkeypatch, no_training):
    command = "compare", cached_task, "--out", tmp_path / "out", "--measure", "synthetic", "--measure", "VPM"
    first = run_cli(*command)
    table = pd.read_csv(tmp_path / "out/compare.csv")
    assert list(table["measure"]) == ["synthetic (default-custom)", "vpm"]
    assert table["cmi"][0] == pytest.approx(read_json(trained / "out/scores.json")["task_average_score"])
    assert ((table["cmi_low"] <= table["cmi"]) & (table["cmi"] <= table["cmi_high"])).all()
    monkeypatch.setattr("pgdl_gan.evaluation.task_evaluator.load_model", lambda _: pytest.fail("it evaluated again"))
    assert run_cli(*command).stdout == first.stdout


def test_the_augmentation_study_requests_three_gans(cached_task, tmp_path, builds):
    configs_path = cached_task / "reference_data/blobs/model_configs.json"
    configs_path.write_text(configs_path.read_text().replace('"h0"', '"augment"'))
    result = run_cli("augmentation", cached_task, "--out", tmp_path / "out", "--recipe", "biggan")
    assert result.exit_code == 0, result.output
    table = pd.read_csv(tmp_path / "out/augmentation.csv")
    assert table[["gan_augmentation", "classifier_augmented"]].values.tolist() == [
        [g, c] for g in ("real-only", "none", "diffaugment") for c in (0, 1)
    ]
    assert [(plan.recipe.gan.augment, plan.recipe.gan.augment_fakes) for plan in builds] == [
        ("crop", False),
        ("none", True),
        ("diffaugment", True),
    ]
    outputs.AUGMENTATION_TABLE.check_writable(tmp_path / "out/augmentation.csv")
    assert b"real-only" in (tmp_path / "out/figures/blobs.augmentation.svg").read_bytes()


def test_an_accented_name_under_an_ascii_locale(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN_CSV.replace("=a", "modèle"), "utf-8")
    Calibration.fit([0.5, 0.6, 0.7, 0.8], [0.6, 0.7, 0.85, 0.9]).save(tmp_path / "fit.json")
    command = "-m", "pgdl_gan", "calibrate", tmp_path / "a.csv", "--apply", tmp_path / "fit.json", "--out", tmp_path
    assert "mod\\xe8le" in run_python(*command, LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)[0]
    assert "modèle" in (tmp_path / "a.synthetic.applied.csv").read_text("utf-8")
