"""Tests of `adapt report`: aggregation, table formats and the HTML page in a browser."""

import base64
import copy
import csv
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from adapt.report.charts import PANELS
from adapt.report.collect import collect_comparisons

UNSAFE_NAME = "=1+1 <script>alert(1)</script> $\\alpha_{x$ | 50% & *b*"


@pytest.fixture
def make_run(trained_run, tmp_path):
    """A function that copies `trained_run`, with a PQ of `pq` + k - t for class k at step t."""

    def write_run(name, pq=10, method="adapt", steps=slice(None), edit=lambda step: None, **config):
        results = copy.deepcopy(trained_run.load_results()) | {"method": method}
        for step in results["steps"]:
            for k, row in enumerate(step["per_class"]):
                row["pq"] = pq + k - step["step"]
            step["pq"] = {"base": pq, "new": pq / 2 if step["step"] else None, "all": pq + 1}
            step["config"] |= {key.replace("__", "."): value for key, value in config.items()}
            step["sources"]["weights"], step["seed"] = name, step["config"]["SEED"]
            edit(step)
        results["steps"] = results["steps"][steps]
        run_directory = tmp_path / "runs" / name
        shutil.copytree(
            trained_run.root, run_directory, ignore=shutil.ignore_patterns("*.pth", "panoptic*")
        )
        (run_directory / "results.json").write_text(json.dumps(results))
        return run_directory

    return write_run


def read_csv_rows(output_directory):
    with (output_directory / "report.csv").open(encoding="utf-8", newline="") as stream:
        return {(row["variant"], row["source"]): row for row in csv.DictReader(stream)}


def test_seeds_are_averaged_per_variant(make_run, run_cli, tmp_path):
    runs = [make_run(f"seed{n}", pq, SEED=n) for n, pq in enumerate((10, 12, 17))]
    make_run("plf", 20, CONT__FUSION="plf")
    make_run("other_lr", 30, SOLVER__BASE_LR=0.0001)
    shutil.copytree(runs[0], tmp_path / "runs" / "duplicate")
    stdout = run_cli("report", tmp_path / "runs", "--out", tmp_path)
    rows = read_csv_rows(tmp_path)
    assert {name for name, _ in rows} == {"adapt", "adapt (FUSION plf)", "adapt (BASE_LR 0.0001)"}
    averaged_row = rows["adapt", "measured"]
    assert (averaged_row["seeds"], averaged_row["base_pq"], averaged_row["base_std"]) == (
        "3",
        "13.0",
        "3.606",
    )
    assert "13.0 ± 3.6" in stdout
    assert r"13.0 $\pm$ 3.6 & 6.5 $\pm$ 1.8" in (tmp_path / "report.tex").read_text()


def test_runs_differing_in_more_than_seed_are_not_averaged(make_run):
    def change_dataset_digest(step):
        step["trained_from"]["labels or images"] = "half"

    runs = [
        make_run("full"),
        make_run("repeated"),
        make_run("half", edit=change_dataset_digest, SEED=1),
    ]
    runs += [make_run(key, **{f"{key}__AMP__ENABLED": True}) for key in ("SOLVER", "TEST")]
    assert [*collect_comparisons(runs)[0].variants] == [
        *("adapt", "adapt #2", "adapt #3"),
        *("adapt (SOLVER.AMP.ENABLED True)", "adapt (TEST.AMP.ENABLED True)"),
    ]


def test_unfinished_run_gets_separate_comparison(make_run):
    comparisons = collect_comparisons(
        [make_run("finished"), make_run("unfinished", steps=slice(2))]
    )
    assert [c.title for c in comparisons] == [
        "panoptic_val 6-1 (3 steps)",
        "panoptic_val 6-1 (2 steps)",
    ]


def test_joint_result_is_split_into_protocol_class_groups(make_run):
    def convert_to_joint_step(step):
        step |= {"step": 0, "classes_by_step": [8], "per_class": step["per_class"][::-1]}

    (comparison,) = collect_comparisons(
        [make_run("joint", steps=slice(2, 3), edit=convert_to_joint_step), make_run("adapt")]
    )
    (joint_result,) = comparison.variants["joint"]
    assert joint_result.last_step["pq"] == pytest.approx({"base": 10.5, "new": 14.5, "all": 11.5})


def test_forgetting_is_relative_to_first_step_of_each_class(make_run):
    (result,) = collect_comparisons([make_run("run")])[0].variants["adapt"]
    forgetting = [PANELS["Forgetting (PQ lost)"](result, step) for step in result.steps]
    assert forgetting == pytest.approx([0, 1, (6 * 2 + 1) / 7])


def test_published_results_appear_only_for_matching_protocol(make_run, run_cli, tmp_path):
    def set_ade20k_classes(step):
        step["classes_by_step"] = [100, 10, 10, 10, 10, 10]
        step["per_class"] = [{"id": i, "name": str(i), "pq": 1} for i in range(150)]

    ade20k_options = {"edit": set_ade20k_classes, "DATASETS__TEST": ["ade20k_panoptic_val"]}
    run = make_run("plf", CONT__FUSION="plf", **ade20k_options)
    assert "adapt [paper]" in run_cli("report", run, "--out", tmp_path)
    rows = read_csv_rows(tmp_path)
    assert rows["adapt", "paper"]["new_pq"] == "26.3"
    assert rows["adapt (FUSION plf)", "paper"]["new_pq"] == "20.8"
    assert ("adapt (FUSION none)", "paper") not in rows
    shuffled_run = make_run("shuffled", CONT__ORDER="ade20k-b", **ade20k_options)
    assert "paper" not in run_cli("report", shuffled_run, "--out", tmp_path).split("Report:")[0]


def test_special_characters_are_escaped_in_every_format(make_run, run_cli, tmp_path):
    run_cli("report", make_run("run", method=UNSAFE_NAME), "--out", tmp_path)
    assert [*read_csv_rows(tmp_path)] == [("'" + UNSAFE_NAME, "measured")]
    assert (
        r"\<script\>alert(1)\</script\> \$\\alpha\_{x\$ \| 50% \& \*b\*"
        in (tmp_path / "report.md").read_text()
    )
    assert (
        r"\$\textbackslash{}alpha\_\{x\$ \textbar{} 50\% \&"
        in (tmp_path / "report.tex").read_text()
    )


@pytest.mark.parametrize("text", ["", '{"format_version": 1, "st', "[1]", '{"format_version": 1}'])
def test_invalid_results_file_is_rejected(run_cli, tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(SystemExit, match=r"results.json is truncated, or is not an ADAPT results"):
        run_cli("report", tmp_path, "--out", tmp_path)


def test_html_report_renders_offline_in_browser(browser_path, make_run, run_cli, tmp_path):
    def rename_first_class(step):
        step["per_class"][0]["name"] = UNSAFE_NAME

    def swap_first_classes(step):
        step["per_class"][:2] = step["per_class"][1::-1]

    make_run("<img src=x>", 40, method=UNSAFE_NAME, edit=rename_first_class)
    make_run("adapt", 30, edit=rename_first_class)
    make_run("shuffled", 34, edit=swap_first_classes, CONT__ORDER=[2, 1, 3, 4, 5, 6, 7, 8])
    run_cli("report", tmp_path / "runs", "--out", tmp_path / "report")
    shutil.rmtree(tmp_path / "runs")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((tmp_path / "report" / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert not errors
        assert page.locator("script").count() == 0
        summary_cells = page.locator(".summary tbody tr").first.locator("*").all_inner_texts()
        assert summary_cells[:4] == [UNSAFE_NAME, "40.0", "20.0", "41.0"]
        class_cells = page.locator(".classes tbody tr").first.locator("> *").all_inner_texts()
        assert class_cells[:3] == [UNSAFE_NAME, "0", "38.0 -2.0"]
        assert page.get_by_text("2 class orders").is_visible()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator(".samples img").count() == 5 * (4 + 3)
        chart_base64 = page.locator(".chart").first.get_attribute("src").split(",")[1]
        assert b"&lt;script&gt;" in base64.b64decode(chart_base64)
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_continual_metrics_appear_in_every_format(make_run, run_cli, tmp_path):
    def set_scores(step):
        step["pq"]["all"], step["stored_bytes"] = [30, 20, 16][step["step"]], 16_000
        for row in step["per_class"]:
            row["pq"] = [10, 14, 9][step["step"]]

    def convert_to_joint(step):
        step |= {"step": 0, "classes_by_step": [8]}
        for row in step["per_class"]:
            row["pq"] = 20

    make_run("continual", edit=set_scores)
    make_run("joint", steps=slice(2, None), edit=convert_to_joint, CONT__BASE_CLS=0)
    stdout = run_cli("report", tmp_path / "runs", "--out", tmp_path)
    # Six base classes score 10, 14 and 9; the class of step 1 scores 14 and 9.
    expected = {
        "mean_over_steps": 22,
        "forgetting": 5,
        "backward_transfer": (6 * -1 - 5) / 7,
        "all_percent_of_joint": 80,
        "new_percent_of_joint": 25,
        "kilobytes_per_class": 2,
    }
    row = read_csv_rows(tmp_path)["adapt", "measured"]
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, abs=1e-3)
    reports = [(tmp_path / f"report.{suffix}").read_text() for suffix in ("md", "tex", "html")]
    assert all("BWT" in text and "-1.6" in text for text in (stdout, *reports))


@pytest.mark.parametrize("num_steps", [1, 2])
def test_stopped_run_is_listed_as_unfinished(num_steps, make_run, run_cli, tmp_path):
    make_run("stopped", method="mib", steps=slice(num_steps))
    if num_steps > 1:  # only a longer run shows that there are more steps
        make_run("finished")
    stdout = run_cli("report", tmp_path / "runs", "--out", tmp_path)
    assert "Unfinished runs" in stdout and "at once" not in stdout and "2 steps" not in stdout
    assert ("mib", "unfinished") in read_csv_rows(tmp_path)
