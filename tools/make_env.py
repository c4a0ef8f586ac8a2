"""Build the conda environment that `environment.yml` describes, on a machine that has no conda.

`make env` runs this in a temporary virtual environment that contains py-rattler and PyYAML.
With an NVIDIA driver, or with CONDA_OVERRIDE_CUDA set, the environment has a CUDA build of PyTorch.
"""

import argparse
import asyncio
import os
import shlex
import subprocess
import sys
from pathlib import Path

import yaml
from rattler import RepoDataRecord, VirtualPackage, VirtualPackageOverrides, install, solve

ROOT = Path(__file__).resolve().parent.parent
PYTORCH_PACKAGES = "pytorch", "libtorch", "torchvision"
CHECK_PROGRAM = """
import adapt.workflows.protocol_runner, timm, torch
print(torch.__version__, torch.version.cuda, torch.cuda.device_count())
"""


async def plan_environment(
    spec: dict, virtual_packages: list[VirtualPackage], has_driver: bool
) -> tuple[list[RepoDataRecord], list[str]]:
    """Return the conda packages to install, and the arguments of `pip install`."""
    *conda_specs, pip_section = spec["dependencies"]
    channels = [name for name in spec["channels"] if name != "nodefaults"]
    pip_args = [arg for line in pip_section["pip"] for arg in shlex.split(line)]
    records = await solve(channels, conda_specs, virtual_packages=virtual_packages)
    by_name = {record.name.normalized: record for record in records}
    detectron2, pytorch = by_name["detectron2"], by_name["pytorch"]
    if not has_driver or str(pytorch.build).startswith("cuda"):
        return records, pip_args
    # ADAPT calls none of Detectron2's compiled operators, so its CPU build suffices. That build
    # excludes conda-forge's CUDA PyTorch, and links against one version, which PyPI has with CUDA.
    print(f"Detectron2 has no usable CUDA build; taking PyTorch {pytorch.version} from PyPI")
    other_specs = [
        line
        for line in (*conda_specs, *detectron2.depends)
        if not line.startswith(("detectron2", *PYTORCH_PACKAGES))
    ]
    records = await solve(channels, other_specs, virtual_packages=virtual_packages)
    return [*records, detectron2], [f"torch=={pytorch.version}", *pip_args]


def check_environment(python: Path, has_driver: bool) -> None:
    """Import ADAPT, print the PyTorch build, and warn if it cannot use the driver."""
    # Some conda packages ship no bytecode, so this import stores it for later commands.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output([python, "-c", CHECK_PROGRAM], env=environment, text=True)
    version, cuda_version, gpu_count = output.split()[-3:]
    build = "without CUDA" if cuda_version == "None" else f"with CUDA {cuda_version}"
    print(f"Installed PyTorch {version} {build}; GPUs that it can use: {gpu_count}")
    if has_driver and gpu_count == "0":
        print(
            f"WARNING: PyTorch {version} {build} cannot use a GPU on this machine. Compare its "
            "CUDA version with that of `nvidia-smi`, or set MODEL.DEVICE cpu in every command.",
            file=sys.stderr,
        )


async def create_environment(prefix: Path, is_dry_run: bool) -> None:
    spec = yaml.safe_load((ROOT / "environment.yml").read_text())
    virtual_packages = VirtualPackage.detect(VirtualPackageOverrides.from_env())
    has_driver = any(p.into_generic().name.normalized == "__cuda" for p in virtual_packages)
    records, pip_args = await plan_environment(spec, virtual_packages, has_driver)
    if is_dry_run:
        print(*sorted(record.file_name for record in records), sep="\n")
        print("pip install", shlex.join(pip_args))
        return
    await install(records, prefix, show_progress=sys.stderr.isatty())
    python = prefix / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *pip_args], cwd=ROOT, check=True)
    check_environment(python, has_driver)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the directory of the environment")
    parser.add_argument("--dry-run", action="store_true", help="only print the packages")
    args = parser.parse_args()
    asyncio.run(create_environment(args.prefix.resolve(), args.dry_run))
