"""Train `adapt learn` on each data set, and print its test scores and CPU time.

python benchmarks/own_data.py DATASET... --out DIR [-- ARGUMENT ...]

A DATASET directory has `train/` and `test/`, each with `images/` and a COCO `labels.json`. Training
never sees `test/`. The ARGUMENTs go to `adapt learn`.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from tabulate import tabulate


def run_adapt(command: str, split: Path, *arguments: object) -> str:
    """Run `command` on the labels of `split`, and return its standard output."""
    data_arguments = "--data", split / "labels.json", "--images", split / "images"
    argv = sys.executable, "-P", "-m", "adapt", command, *data_arguments, *arguments
    return subprocess.run([*map(str, argv)], check=True, stdout=subprocess.PIPE, text=True).stdout


def get_child_cpu_minutes() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) / 60


def measure_dataset(dataset: Path, output_directory: Path, arguments: list[str]) -> dict[str, Any]:
    start_minutes = get_child_cpu_minutes()
    print(
        run_adapt("learn", dataset / "train", "--out", output_directory, *arguments),
        file=sys.stderr,
    )
    minutes = get_child_cpu_minutes() - start_minutes
    checkpoint_path = max(output_directory.glob("step*/model_final.pth"))
    evaluation_arguments = checkpoint_path, "--json", "--out", output_directory / "evaluation"
    scores = json.loads(run_adapt("evaluate", dataset / "test", *evaluation_arguments))
    fractions = {"PQ": scores["All"]["pq"], "mask AP": scores["ap"], "AP50": scores.get("ap50")}
    percentages = {name: value and 100 * value for name, value in fractions.items()}
    return {"data set": dataset.name, **percentages, "CPU minutes": minutes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+", metavar="DATASET")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    argv = sys.argv[1:]
    end = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:end])
    rows = [measure_dataset(path, args.out / path.name, argv[end + 1 :]) for path in args.datasets]
    print(tabulate(rows, "keys", floatfmt=".1f", missingval="n/a"))


if __name__ == "__main__":
    main()
