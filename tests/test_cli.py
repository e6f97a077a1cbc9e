"""The command line: its input files, output files, messages and exit statuses."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import get_sleepstudy_fit

import taskzoo as tz
from taskzoo.cli import main
from taskzoo.cli.flags import render_diagnosis
from taskzoo.datasets.messages import METHOD_NUTS
from taskzoo.inference.findings import Diagnosis, Finding

SLEEP = tz.datasets.load_frame("sleepstudy")
ROLES = ["--task", "task", "--target", "reaction_ms", "--inputs", "day"]


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def test_fit_and_predict_from_a_csv_file_with_a_title_and_decimal_commas(tmp_path, capsys):
    labels = {308: "007", 309: "7", 310: "=1+1", 330: "<script>$a^$"}
    frame = SLEEP.assign(task=[labels.get(task, f"s{task}") for task in SLEEP["task"]])
    source = tmp_path / "<b>.csv"
    source.write_text("Sleep study\n\n" + frame.to_csv(sep=";", decimal=",", index=False), "utf-8-sig")
    assert run_cli("fit", source, *ROLES, "--out", tmp_path / "out") == 0
    fit = tz.load(tmp_path / "out/fit.nc")
    np.testing.assert_array_equal(fit.data.y, SLEEP["reaction_ms"])
    assert fit.data.n_tasks == 18

    table = pd.read_csv(tmp_path / "out/coefficients.csv", dtype={"task": str}).set_index(["task", "input"])
    assert table.loc[("007", "day"), "mean"] == pytest.approx(fit.summary("coef").loc["coef[007, day]", "mean"])
    assert "'=1+1" in table.index
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "Inference worked" in page
    assert "<b>" not in page
    assert page.count("<img") == 4
    assert all(target.startswith("data:") for target in re.findall(r'(?:src|href)="([^"]*)"', page))

    (tmp_path / "new.csv").write_text("day,task\n3,7\n3,8\n")
    predict_arguments = ["predict", tmp_path / "out/fit.nc", tmp_path / "new.csv", "--out", tmp_path / "predicted.csv"]
    assert run_cli(*predict_arguments) == 2
    assert re.search("not seen the task '8'.*--new-tasks", capsys.readouterr().err)
    assert run_cli(*predict_arguments, "--new-tasks") == 0
    expected = fit.predict(pd.DataFrame({"day": 3, "task": ["7", "8"]}), new_tasks=True)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "predicted.csv")[expected.columns], expected)
    for arguments in (predict_arguments, ["fit", source, *ROLES, "--out", tmp_path / "out"]):
        assert run_cli(*arguments) == 2
        assert "--overwrite" in capsys.readouterr().err


@pytest.mark.slow
def test_compare_ranks_priors_fitted_to_a_parquet_file(tmp_path):
    SLEEP.to_parquet(tmp_path / "sleep.parquet")
    priors = ["--priors", "pooled", "shared-mean"]
    assert run_cli("compare", tmp_path / "sleep.parquet", *ROLES, *priors, "--out", tmp_path) == 0
    assert pd.read_csv(tmp_path / "comparison.csv")["prior"].tolist() == ["shared-mean", "pooled"]
    assert tz.load(tmp_path / "shared-mean/fit.nc").posterior.equals(get_sleepstudy_fit().posterior)
    assert "Comparison" in (tmp_path / "report.html").read_text("utf-8")


def test_failed_diagnostics_appear_in_every_output_and_exit_status(tmp_path, capsys):
    assert run_cli("fit", "sleepstudy", "--draws", 20, "--without-rows", "--out", tmp_path) == 3
    assert pd.read_csv(tmp_path / "diagnosis.csv")["name"][0] == "failed"
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Inference FAILED" in page
    assert "Rows and fitted curves" not in page
    for output in (capsys.readouterr().out, page, (tmp_path / "diagnosis.csv").read_text("utf-8")):
        assert "--draws" in output
        assert "tz.NUTS()" not in output
    assert run_cli("predict", tmp_path / "fit.nc", "sleepstudy", "--out", tmp_path / "predicted.csv") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sleepstdy"], "Did you mean 'sleepstudy'"),
        (["radon", "--inputs", "floor"], "--task and --target"),
        (["radon", "--prior", "cluster:2"], "Did you mean 'clusters'"),
        (["radon", "--prior", "clusters"], "as clusters:2"),
        (["radon", "--on", "floor"], "--on applies only"),
        (["radon", "--prior", "clusters:2", "--on", "flor"], "--on names 'flor'"),
        (["sleepstudy", "--prior", "gated:2"], "--task-features"),
        (["radon", "--prior", "evolving"], "Pass --time as"),
        (["radon", "--likelihood", "binomial"], "needs --trials"),
        (["radon", "--likelihood", "poisson"], "must hold counts"),
    ],
)
def test_invalid_requests_are_rejected_before_anything_is_written(arguments, message, tmp_path, capsys):
    assert run_cli("fit", *arguments, "--out", tmp_path / "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("filename", ["a.csv", "a.txt"])
@pytest.mark.parametrize("target", ["reaction_ms", "time=", "score in row 3", "drop_missing=True", "tz.NUTS()"])
def test_errors_use_flags_and_line_numbers_and_keep_column_names(target, filename, tmp_path, capsys):
    (tmp_path / filename).write_text(f"task,{target},day\n\n1,200,0\n1,,1\n")
    assert run_cli("fit", tmp_path / filename, "--task", "task", "--target", target, "--out", tmp_path) == 2
    assert capsys.readouterr().err == (
        f"taskzoo: Column '{target}' has a missing value in line 4. "
        "Fill it in, or pass --drop-missing to drop such rows.\n"
    )


def test_errors_in_a_parquet_file_name_the_row(tmp_path, capsys):
    SLEEP.assign(day=SLEEP["day"].mask(SLEEP.index == 4)).to_parquet(tmp_path / "a.parquet")
    assert run_cli("fit", tmp_path / "a.parquet", *ROLES, "--out", tmp_path) == 2
    assert "missing value in row 4." in capsys.readouterr().err


@pytest.mark.filterwarnings("always")
def test_warnings_use_flags_and_other_text_is_unchanged(tmp_path, capsys, monkeypatch):
    def warn_and_fail(name):
        warnings.warn("The input 'time=' is rare. Use " + METHOD_NUTS + ".", stacklevel=1)
        raise FileNotFoundError(2, "No such file", "time=.csv")

    monkeypatch.setattr(tz.datasets, "load", warn_and_fail)
    assert run_cli("fit", "sleepstudy", "--out", tmp_path) == 2
    assert capsys.readouterr().err.splitlines() == [
        "Warning: The input 'time=' is rare. Use --method nuts.",
        "taskzoo: [Errno 2] No such file: 'time=.csv'",
    ]


def test_findings_use_flags_and_keep_column_names():
    finding = Finding("failure", "scarce input", "The input 'on=' is rare.", "Use " + METHOD_NUTS + ".")
    (rendered,) = render_diagnosis(Diagnosis((finding,), {})).findings
    assert str(rendered) == "[failure: scarce input] The input 'on=' is rare. Use --method nuts."


@pytest.mark.slow
def test_the_demo_ranks_partial_above_complete_pooling(capsys):
    assert run_cli("demo") == 0
    output = capsys.readouterr().out
    ranking = output.split("elpd is better")[1].split("Price elasticity by cluster")[0]
    assert ranking.index("shared mean") < ranking.index("pooled")
    assert "False" not in ranking
    assert "Inference worked" in output
