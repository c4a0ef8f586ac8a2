"""Build the conda environment that `environment.yml` describes, on a machine that has no conda.

`make env` runs this in a temporary virtual environment that contains py-rattler and PyYAML.
"""

import asyncio
import shlex
import subprocess
import sys
from pathlib import Path

import yaml
from rattler import VirtualPackage, install, solve

ROOT = Path(__file__).resolve().parent.parent


async def create_environment(prefix: Path) -> None:
    spec = yaml.safe_load((ROOT / "environment.yml").read_text())
    *conda_packages, pip_section = spec["dependencies"]
    channels = [name for name in spec["channels"] if name != "nodefaults"]
    # The virtual packages include `__cuda` where a driver is present, which enables CUDA builds.
    records = await solve(channels, conda_packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())
    pip_args = [arg for line in pip_section["pip"] for arg in shlex.split(line)]
    pip_command = [prefix / "bin" / "python", "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip_command, *pip_args], cwd=ROOT, check=True)


if __name__ == "__main__":
    asyncio.run(create_environment(Path(sys.argv[1]).resolve()))
