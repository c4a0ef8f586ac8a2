"""Tests of study planning and execution."""

import shlex
from collections import Counter
from pathlib import Path

import pytest
import yaml

from adapt.checkpoint.serialization import load_checkpoint
from adapt.run_directory import RunDirectory
from adapt.workflows.protocol_runner import load_protocol
from adapt.workflows.study import plan_study

VARIANTS = {
    "finetune": {"keys": {"CONT.METHOD": "finetune"}},
    "mib": {"presets": ["comformer"], "keys": {"CONT.METHOD": "mib"}},
    "plop": {"presets": ["comformer"], "keys": {"CONT.METHOD": "plop"}},
    "comformer": {"presets": ["comformer"], "keys": {"CONT.METHOD": "comformer"}},
    "eclipse": {"presets": ["eclipse"]},
    "adapt": {"seeds": [1, 2]},
    "plf": {"seeds": [1], "keys": {"CONT.FUSION": "plf"}},
    "softmax-masks": {"presets": ["comformer"]},
    "unbiased": {"keys": {"CONT.DIST.UKD": True, "CONT.FUSION": "none"}},
    "heads": {"keys": {"CONT.TRAINABLE": [], "CONT.DIST.ALPHA": 1, "CONT.DIST.GAMMA": 0}},
    "disjoint": {"keys": {"CONT.MODE": "disjoint"}},
    "shuffled": {"keys": {"CONT.ORDER": [8, 2, 3, 4, 5, 6, 7, 1]}},
}


@pytest.mark.parametrize(
    ("name", "base_count", "train_count", "rescore_count"),
    [
        ("table1", 6, 37, 0),
        ("table2", 2, 3, 2),
        ("table3", 1, 8, 0),
        ("table4", 1, 16, 0),
        ("table5", 1, 1, 2),
        ("table7", 3, 7, 0),
        ("table8", 3, 15, 0),
        ("figure3", 30, 30, 0),
        ("figure4", 3, 3, 0),
        ("recent", 5, 16, 0),
        ("voc_dinov2", 5, 64, 0),
        ("adapt_plus_vit", 1, 1, 4),
        ("ade20k_dinov2", 1, 7, 0),
        ("coco5k", 2, 19, 7),
        ("facades", 1, 14, 9),
        ("adapt_plus", 1, 7, 7),
        ("adapt_plus_transfer", 2, 12, 0),
    ],
)
def test_builtin_study_has_no_duplicate_training_jobs(name, base_count, train_count, rescore_count):
    job_counts = Counter(job.stage for job in plan_study(name, Path("out"), [], None))
    assert [job_counts[stage] for stage in range(3)] == [base_count, train_count, rescore_count]


def test_baselines_use_published_settings():
    jobs = {job.output_directory.as_posix(): job for job in plan_study("table1", Path(), [], None)}

    def load_last_step_config(run):
        job = jobs[f"ade20k/{run}/seed42"]
        return [*load_protocol(job.config_path, job.overrides).values()][-1]

    comformer_cfg, eclipse_cfg = (
        load_last_step_config("50-50/comformer"),
        load_last_step_config("50-50/eclipse"),
    )
    learning_rates = [
        cfg.SOLVER.BASE_LR * cfg.CONT.LR_FACTOR for cfg in (comformer_cfg, eclipse_cfg)
    ]
    assert learning_rates == pytest.approx([5e-5, 5e-4])
    assert (comformer_cfg.MODEL.MASK_FORMER.RECIPE, comformer_cfg.SOLVER.IMS_PER_BATCH) == (
        "comformer",
        8,
    )
    assert (eclipse_cfg.CONT.ITERS_PER_CLASS, eclipse_cfg.CONT.ECLIPSE.LOGIT_MANI_DELTAS) == (
        2400,
        [0.5, -0.4],
    )


def test_every_variant_type_runs_and_resumes(make_overrides, run_cli, tmp_path):
    study_path, output_directory = tmp_path / "custom.yaml", tmp_path / "path with spaces"
    study_path.write_text(
        yaml.safe_dump({"protocols": ["demo"], "variants": VARIANTS}, sort_keys=False)
    )
    command = (
        "study",
        study_path,
        "--out",
        output_directory,
        *make_overrides(output_directory, "SOLVER.MAX_ITER", 2)[2:],
    )
    listed_commands = [
        line for line in run_cli(*command, "--list").splitlines() if line.startswith("adapt")
    ]
    assert not output_directory.exists()
    for line in listed_commands:
        run_cli(*shlex.split(line)[1:])
    assert len(list((output_directory / "bases").iterdir())) == 5

    expected_mtimes = {
        path: path.stat().st_mtime_ns for path in output_directory.rglob("model_final.pth")
    }
    stdout = run_cli(*command)
    assert {
        path: path.stat().st_mtime_ns for path in output_directory.rglob("model_final.pth")
    } == expected_mtimes
    assert "adapt (FUSION plf)" in stdout
    assert (output_directory / "reports" / "custom" / "report.html").is_file()
    seed1_run, seed2_run, plf_run = (
        RunDirectory(output_directory / "demo" / run)
        for run in ("adapt/seed1", "adapt/seed2", "plf/seed1")
    )
    digests = [
        [load_checkpoint(run.get_final_checkpoint_path(step)).digest for step in (0, 2)]
        for run in (seed1_run, seed2_run, plf_run)
    ]
    assert digests[0] == digests[2] != digests[1]
    assert digests[0][0] == digests[1][0]
    assert not (plf_run.get_step_directory(2) / "metrics.json").exists()


def test_rescore_rejects_training_config_change(trained_run, make_overrides, run_cli, tmp_path):
    with pytest.raises(SystemExit, match=r"MAX_ITER 0, not 4.*only inference keys can differ"):
        run_cli("protocol", "demo", "--rescore", trained_run.root, *make_overrides(tmp_path))


@pytest.mark.parametrize(
    ("variant", "message"),
    [({"key": {}}, "unknown field `key`"), ({"keys": {"CONT.FUSON": "plf"}}, "CONT.FUSION?")],
)
def test_invalid_study_error_names_file_and_cause(run_cli, tmp_path, variant, message):
    (tmp_path / "a.yaml").write_text(
        yaml.safe_dump({"protocols": ["demo"], "variants": {"a": variant}})
    )
    with pytest.raises(SystemExit, match=f"a.yaml.*{message}"):
        run_cli("study", tmp_path / "a.yaml", "--list")
