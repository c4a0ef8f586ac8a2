"""Time ADAPT and transformers alternately in one process, with the same threads and allocator."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from adapt.bench import adapt_workloads, eomt_workloads, transformers_workloads
from adapt.bench.benchmark_config import BenchmarkConfig, Workload
from adapt.bench.profiling import count_flops, measure_peak_memory, measure_time
from adapt.config import (
    apply_overrides,
    get_config,
    load_config,
    load_preset_overrides,
)
from adapt.errors import InputError
from adapt.ops.dispatch import is_bf16_supported
from adapt.ops.execution import enable_tf32
from adapt.utils.allocator import configure_malloc
from adapt.utils.env import resolve_device
from adapt.utils.progress import create_progress_bar

WorkloadBuilder = Callable[[BenchmarkConfig, bool], Workload]
# By group name: the transformers workload, and the ADAPT workloads that are compared with it.
WORKLOAD_GROUPS: dict[str, tuple[WorkloadBuilder, dict[str, WorkloadBuilder]]] = {
    "inference": (
        transformers_workloads.build_inference_workload,
        {"inference": adapt_workloads.build_inference_workload},
    ),
    "incremental": (
        transformers_workloads.build_incremental_workload,
        {
            "incremental": adapt_workloads.build_incremental_workload,
            "cached": adapt_workloads.build_cached_workload,
        },
    ),
    "base": (
        transformers_workloads.build_base_workload,
        {"base": adapt_workloads.build_base_workload},
    ),
    "vit_inference": (
        eomt_workloads.build_inference_workload,
        {"vit_inference": partial(adapt_workloads.build_inference_workload, step=0)},
    ),
    "vit_base": (
        eomt_workloads.build_base_workload,
        {"vit_base": adapt_workloads.build_base_workload},
    ),
}
# The model of the "vit" groups is what `adapt learn` trains on large objects, with no token cache.
VIT_CONFIG = "learn/starter_cpu.yaml"
VIT_OVERRIDES = ["INPUT.IMAGE_SIZE", "448", "INPUT.MAX_SIZE_TRAIN", "448", "CONT.CACHE.VIEWS", "0"]
# The methods of the paper's Table 6.
PRESETS_BY_METHOD = {"comformer": ["comformer"], "eclipse": ["eclipse"], "adapt": []}
GPU_CALLS_PER_ROUND = 20  # exceeds the prefetched batch count, so that data loading is timed


class BenchmarkCase(NamedTuple):
    builder: WorkloadBuilder
    benchmark: BenchmarkConfig
    use_bf16: bool

    def build_workload(self) -> Workload:
        return self.builder(self.benchmark, self.use_bf16)

    def build_eager_workload(self) -> Workload:
        """Build the workload without CUDA graphs, so that `count_flops` sees every operator."""
        cfg = self.benchmark.cfg.clone()
        cfg.MODEL.CUDA_GRAPHS = False
        cfg.DATALOADER.NUM_WORKERS = 0
        return self.builder(replace(self.benchmark, cfg=cfg), self.use_bf16)


def run_benchmark(
    num_rounds: int, overrides: Sequence[str] = (), precisions: Sequence[str] = ("fp32", "bf16")
) -> dict[str, Any]:
    """Time each of `WORKLOAD_GROUPS` in each of `precisions`, with config `overrides`.

    Returns:
        measured: `ms`, `peak_mb` and `gflop` by case. The transformers cases start with `peer_`.
        ratios: the median time of transformers divided by that of ADAPT, or None if not timed.
            The baseline is fp32, except in `*_vs_autocast`, where both use bf16.
        machine: a description of the hardware, library versions and model.
        notes: messages about skipped cases.
    """
    measurements: dict[str, dict[str, float]] = {}
    ratios: dict[str, float | None] = {}

    def compute_speedup(baseline: str, name: str) -> float | None:
        if baseline not in measurements or name not in measurements:
            return None
        return measurements[baseline]["ms"] / measurements[name]["ms"]

    with create_benchmark_config(overrides) as benchmark:
        device, notes = benchmark.device, []
        batch_overrides = "SOLVER.IMS_PER_BATCH", str(benchmark.batch_size)
        vit_cfg = load_config(VIT_CONFIG, [*VIT_OVERRIDES, *batch_overrides, *overrides])
        vit_benchmark = replace(benchmark, cfg=vit_cfg)
        if not is_bf16_supported(device):
            precisions = ["fp32"]
            notes.append("bf16 was not timed: this hardware has no native bf16 support.")
        for group, (baseline_builder, adapt_builders) in WORKLOAD_GROUPS.items():
            baseline = f"peer_{group}"
            group_benchmark = vit_benchmark if group.startswith("vit") else benchmark
            cases = {
                f"{name}_{precision}": BenchmarkCase(builder, group_benchmark, precision == "bf16")
                for name, builder in {baseline: baseline_builder, **adapt_builders}.items()
                for precision in precisions
            }
            measurements |= _measure_cases(group, cases, num_rounds, device)
            for name in adapt_builders:
                ratios[f"{name}_fp32"] = compute_speedup(f"{baseline}_fp32", f"{name}_fp32")
                ratios[f"{name}_bf16"] = compute_speedup(f"{baseline}_fp32", f"{name}_bf16")
                ratios[f"{name}_vs_autocast"] = compute_speedup(f"{baseline}_bf16", f"{name}_bf16")
    vit_size = vit_cfg.INPUT.IMAGE_SIZE
    machine = f"{_describe_environment(benchmark)}; ViT-S at {vit_size} x {vit_size}"
    return {"ratios": ratios, "measured": measurements, "machine": machine, "notes": notes}


def compare_methods(num_rounds: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Measure each method's cost at step 1 of ADE20K 100-10, as in the paper's Table 6.

    Each method uses its preset, except that the batch size is the same for all.
    """
    costs, training_cases, inference_cases = {}, {}, {}
    with create_benchmark_config(overrides) as benchmark:
        for method, presets in PRESETS_BY_METHOD.items():
            cfg = benchmark.cfg.clone()
            apply_overrides(cfg, [arg for name in presets for arg in load_preset_overrides(name)])
            cfg.CONT.METHOD, cfg.SOLVER.IMS_PER_BATCH = method, benchmark.batch_size
            # Equal thresholds give every method the same number of queries to post-process.
            cfg.MODEL.MASK_FORMER.TEST = benchmark.cfg.MODEL.MASK_FORMER.TEST
            method_benchmark = replace(benchmark, cfg=cfg)
            costs[method] = adapt_workloads.get_training_cost(method_benchmark)
            arguments = method_benchmark, cfg.SOLVER.AMP.ENABLED
            training_cases[method] = BenchmarkCase(
                adapt_workloads.build_incremental_workload, *arguments
            )
            inference_cases[method] = BenchmarkCase(
                adapt_workloads.build_inference_workload, *arguments
            )
        training = _measure_cases("incremental", training_cases, num_rounds, benchmark.device)
        inference = _measure_cases("inference", inference_cases, num_rounds, benchmark.device)
    for method, cost in costs.items():
        cost.update({"iteration_ms": training[method]["ms"], **inference[method]})
    return {"methods": costs, "machine": _describe_environment(benchmark)}


@contextmanager
def create_benchmark_config(overrides: Sequence[str]) -> Iterator[BenchmarkConfig]:
    """Yield the default config with `overrides`, its device and a temporary directory."""
    configure_malloc()
    cfg = get_config()
    apply_overrides(cfg, overrides)
    device = resolve_device(cfg.MODEL.DEVICE)
    if device.type == "cpu" and "SOLVER.IMS_PER_BATCH" not in overrides:
        cfg.SOLVER.IMS_PER_BATCH = 2
    is_tf32 = cfg.MODEL.TF32 and device.type == "cuda"  # also applies to transformers
    with tempfile.TemporaryDirectory() as directory, enable_tf32(is_tf32):
        yield BenchmarkConfig(cfg, device, Path(directory))


def _measure_cases(
    group: str, cases: Mapping[str, BenchmarkCase], num_rounds: int, device: torch.device
) -> dict[str, dict[str, float]]:
    """Time `cases` in round-robin order, and return their `ms`, `peak_mb` and `gflop`.

    Values are per image if `group` ends in "inference", and otherwise per training iteration.
    """
    if num_rounds < 1:
        raise InputError(f"--rounds must be 1 or more, got {num_rounds}")
    if group.endswith("inference"):  # short workloads have a higher timing variance
        num_rounds *= 3
    iteration_counts = {
        name: adapt_workloads.NUM_CACHED_ITERATIONS if name.startswith("cached") else 1
        for name in cases
    }
    workloads, metrics, is_cuda = {}, {}, device.type == "cuda"
    durations: dict[str, list[float]] = {name: [] for name in cases}
    with create_progress_bar(None, group, total=len(cases) * (num_rounds + 1)) as progress_bar:
        for name, case in cases.items():
            torch.manual_seed(0)
            # The first iteration allocates the optimizer state, so memory peaks in the second.
            num_calls = 1 if iteration_counts[name] > 1 else 2
            workloads[name], peak_bytes = measure_peak_memory(
                case.build_workload, device, num_calls
            )
            needs_eager = is_cuda and not name.startswith("peer")
            num_flops = count_flops(case.build_eager_workload() if needs_eager else workloads[name])
            gflop = num_flops / 1e9 / iteration_counts[name]
            metrics[name] = {"peak_mb": peak_bytes / 1e6, "gflop": gflop}
            progress_bar.update()
        for name in [*cases] * num_rounds:
            is_short = is_cuda and not name.startswith(("peer", "cached"))
            duration = measure_time(workloads[name], device, GPU_CALLS_PER_ROUND if is_short else 1)
            durations[name].append(duration / iteration_counts[name])
            progress_bar.update()
    return {
        name: {"ms": 1e3 * statistics.median(durations[name]), **metrics[name]} for name in cases
    }


def _describe_environment(benchmark: BenchmarkConfig) -> str:
    hardware = f"{torch.backends.cpu.get_cpu_capability()} CPU, {torch.get_num_threads()} threads"
    if benchmark.device.type == "cuda":
        hardware = torch.cuda.get_device_name()
    size = benchmark.cfg.INPUT.IMAGE_SIZE
    return (
        f"{hardware}; PyTorch {torch.__version__}, transformers {transformers.__version__}; "
        f"ResNet-{benchmark.cfg.MODEL.RESNETS.DEPTH} at {size} x {size}, "
        f"training batch {benchmark.batch_size}"
    )
