"""Tests of the results that `adapt bench` reports. No test asserts a run time."""

import json
from itertools import chain

from adapt.report.console_tables import format_benchmark, format_method_costs

SMALL_MODEL_OVERRIDES = {
    "MODEL.DEVICE": "cpu",
    "INPUT.IMAGE_SIZE": 64,
    "MODEL.TIMM.NAME": "test_vit",
    "MODEL.RESNETS.DEPTH": 10,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.SEM_SEG_HEAD.MASK_DIM": 32,
    "MODEL.SEM_SEG_HEAD.TRANSFORMER_ENC_LAYERS": 1,
    "MODEL.SEM_SEG_HEAD.TRANSFORMER_ENC_DIM_FEEDFORWARD": 64,
    "MODEL.MASK_FORMER.HIDDEN_DIM": 64,
    "MODEL.MASK_FORMER.DIM_FEEDFORWARD": 128,
    "MODEL.MASK_FORMER.DEC_LAYERS": 2,
    "MODEL.MASK_FORMER.NUM_OBJECT_QUERIES": 24,
    "MODEL.MASK_FORMER.TRAIN_NUM_POINTS": 64,
}
BENCH_ARGS = "--json", "--rounds", 1, *chain.from_iterable(SMALL_MODEL_OVERRIDES.items())


def test_benchmark_reports_every_workload(run_cli, monkeypatch):
    # Two iterations cover a cache miss and a cache hit.
    monkeypatch.setattr("adapt.bench.adapt_workloads.NUM_CACHED_ITERATIONS", 2)
    small_eomt = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_blocks": 1,
    }
    monkeypatch.setattr("adapt.bench.eomt_workloads.EOMT_SMALL", small_eomt)
    results = json.loads(run_cli("bench", *BENCH_ARGS))
    assert "cached_fp32" in format_benchmark(results)
    for workload in ("inference", "incremental", "base", "vit_inference", "vit_base"):
        adapt_metrics = results["measured"][f"{workload}_fp32"]
        baseline_metrics = results["measured"][f"peer_{workload}_fp32"]
        assert results["ratios"][f"{workload}_fp32"] == baseline_metrics["ms"] / adapt_metrics["ms"]
        assert f"{workload}_bf16" in results["ratios"]
        assert min(*adapt_metrics.values(), *baseline_metrics.values()) > 0


def test_method_comparison_reports_parameter_and_iteration_counts(run_cli):
    costs = json.loads(run_cli("bench", "--methods", *BENCH_ARGS))
    parameter_counts = [
        costs["methods"][method]["trained_m"] for method in ("eclipse", "adapt", "comformer")
    ]
    assert parameter_counts == sorted(parameter_counts)
    assert "16000" in format_method_costs(costs)
