"""Run the GPU tests, compare losses with the reference implementation, and run the benchmark.

python benchmarks/gpu_check.py [KEY VALUE ...]
"""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tabulate import tabulate

from adapt.bench import adapt_workloads
from adapt.bench.runner import create_benchmark_config, run_benchmark

REPOSITORY_ROOT = Path(__file__).parent.parent
NUM_ITERATIONS = 6
LOSS_TOLERANCE = 0.03  # relative; under bf16, rounding changes some matchings
GB_PER_IMAGE = 4  # the benchmark keeps the ADAPT and transformers trainers in memory together
WORKLOADS = {
    "base": adapt_workloads.build_base_workload,
    "incremental": adapt_workloads.build_incremental_workload,
}
REFERENCE_OVERRIDES = ["MODEL.TRITON", "False"]  # also disables CUDA graphs and compilation


def compute_losses(workload: str, overrides: list[str]) -> list[float]:
    """Return the total loss of each of the first `NUM_ITERATIONS` iterations, under bf16."""
    with create_benchmark_config(overrides) as benchmark:
        torch.manual_seed(0)
        run_iteration = WORKLOADS[workload](benchmark, True)
        return [run_iteration() for _ in range(NUM_ITERATIONS)]


def compare_training(overrides: list[str]) -> list[list[str]]:
    """Return one table row per workload, comparing the default and reference losses.

    The default configuration runs in subprocesses, so that the workloads compile in parallel.
    """
    rows = []
    with ProcessPoolExecutor(len(WORKLOADS), multiprocessing.get_context("spawn")) as pool:
        futures = {name: pool.submit(compute_losses, name, overrides) for name in WORKLOADS}
        for name, future in futures.items():
            pairs = zip(
                future.result(), compute_losses(name, overrides + REFERENCE_OVERRIDES), strict=True
            )
            relative_error = max(abs(actual / expected - 1) for actual, expected in pairs)
            torch.cuda.empty_cache()
            result = f"losses within {relative_error:.2%} over {NUM_ITERATIONS} iterations"
            rows.append(
                [
                    f"{name} against the reference",
                    result,
                    format_status(relative_error < LOSS_TOLERANCE),
                ]
            )
    return rows


def format_status(has_passed: bool) -> str:
    return "ok" if has_passed else "FAILED"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("gpu-check: no CUDA device is available to PyTorch")
    start = time.perf_counter()
    memory_gb = torch.cuda.get_device_properties().total_memory / 1e9
    batch_size = max(1, min(16, int(memory_gb / GB_PER_IMAGE)))
    overrides = [
        "SOLVER.IMS_PER_BATCH",
        str(batch_size),
        "MODEL.CUDA_GRAPHS",
        "True",
        *sys.argv[1:],
    ]

    command = sys.executable, "-m", "pytest", "-m", "gpu", "--tb=short"
    with subprocess.Popen(
        command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, text=True
    ) as pytest_process:
        rows = compare_training(overrides)
        test_output = pytest_process.communicate()[0]
    if pytest_process.returncode:
        print(test_output, file=sys.stderr)
    rows.insert(
        0, ["GPU tests", test_output.splitlines()[-1], format_status(not pytest_process.returncode)]
    )

    results = run_benchmark(3, overrides, precisions=["bf16"])
    for name, row in results["measured"].items():
        ratio = results["ratios"].get(name.replace("bf16", "vs_autocast"))
        summary = f"{row['ms']:.1f} ms, peak {row['peak_mb'] / 1e3:.1f} GB"
        rows.append([name, summary + (f", {ratio:.1f}x speedup" if ratio else ""), ""])
    rows.append(["duration", f"{time.perf_counter() - start:.0f} s", ""])
    print(results["machine"], *results["notes"], tabulate(rows, ["check", "result", ""]), sep="\n")
    sys.exit(any(row[2] == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
