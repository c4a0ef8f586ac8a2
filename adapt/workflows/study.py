"""`adapt study`: run variants and seeds over protocols, deduplicating identical training."""

import hashlib
import json
import logging
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import msgspec
from detectron2.config import CfgNode

from adapt.checkpoint.compatibility import get_training_config
from adapt.config import (
    format_overrides,
    get_config,
    load_config,
    load_preset_overrides,
    load_yaml_with_bases,
    resolve_config_path,
    select_config_values,
)
from adapt.errors import InputError
from adapt.run_directory import RunDirectory
from adapt.workflows.protocol_runner import load_protocol, run_protocol, run_protocol_step

logger = logging.getLogger(__name__)
Seeds = Annotated[list[int], msgspec.Meta(min_length=1)]
MAX_RUNS = 10_000
BASE_STAGE, TRAIN_STAGE, RESCORE_STAGE = range(3)
STAGE_TITLES = "Base models", "Incremental steps", "Variants that differ only at inference"


class Variant(msgspec.Struct, forbid_unknown_fields=True):
    presets: list[str] = []
    keys: dict[str, Any] = {}
    changes: dict[str, dict[str, Any]] = {}  # additional overrides, by protocol
    seeds: Seeds = msgspec.field(default_factory=lambda: [42])  # for incremental steps only
    protocols: list[str] | None = None  # overrides `Study.protocols`


class Study(msgspec.Struct, forbid_unknown_fields=True):
    protocols: list[str]
    variants: dict[str, Variant]
    only: list[str] | None = None  # the variants to run, selected from a `_BASE_` file
    sweep: dict[str, list[Any]] = {}  # each variant runs for every combination of these values


@dataclass(frozen=True)
class Job:
    """One `adapt` command, which depends only on jobs of lower stages."""

    stage: int
    config_path: str  # the step 0 config in BASE_STAGE, otherwise the protocol directory
    overrides: list[str]
    output_directory: Path
    source_path: Path | None = None  # TRAIN_STAGE: base checkpoint; RESCORE_STAGE: trained run

    def build_command(self) -> list[str]:
        overrides = self._all_overrides
        if self.stage == BASE_STAGE:
            return ["adapt", "train", "--config-file", self.config_path, "--resume", *overrides]
        option = "--base" if self.stage == TRAIN_STAGE else "--rescore"
        source_args = [option, str(self.source_path)] if self.source_path else []
        return ["adapt", "protocol", self.config_path, *source_args, *overrides]

    def run(self) -> None:
        if self.stage == BASE_STAGE:
            run_protocol_step(self.config_path, self._all_overrides, resume=True)
        elif self.stage == TRAIN_STAGE:
            run_protocol(self.config_path, self._all_overrides, base_path=self.source_path)
        else:
            run_protocol(self.config_path, self._all_overrides, rescore_directory=self.source_path)

    @property
    def _all_overrides(self) -> list[str]:
        return [*self.overrides, "OUTPUT_DIR", str(self.output_directory)]


def plan_study(
    name: str, output_directory: Path, overrides: Sequence[str], base_path: Path | None
) -> list[Job]:
    """Return the jobs of the study `name`, a built-in name or a YAML path, in dependency order.

    If `base_path` is set, that checkpoint replaces all base models.
    """
    if reserved_keys := {"OUTPUT_DIR", "SEED"} & {*overrides[::2]}:
        raise InputError(f"a study sets {min(reserved_keys)} itself, from --out and its `seeds`")
    study_path = resolve_config_path(name if Path(name).suffix else f"studies/{name}.yaml")
    jobs: dict[Path, Job] = {}
    directories_by_hash: dict[str, Path] = {}
    for protocol, variant_overrides, seed, relative_path in _expand_runs(study_path):
        run_directory = output_directory / relative_path
        if run_directory in jobs:
            raise InputError(f"two runs of {name} would share {run_directory}")
        run_overrides = [*variant_overrides, *overrides]
        seeded_overrides = [*run_overrides, "SEED", str(seed)]
        configs = [*load_protocol(protocol, seeded_overrides).values()]
        source_path = base_path if len(configs) > 1 else None
        if len(configs) > 1 and not base_path:
            base_config_path = f"{protocol}/step0.yaml"
            base_hash = _hash_training_config([load_config(base_config_path, run_overrides)])
            base_directory = output_directory / "bases" / base_hash
            base_job = Job(BASE_STAGE, base_config_path, run_overrides, base_directory)
            jobs.setdefault(base_directory, base_job)
            source_path = RunDirectory(base_directory).get_final_checkpoint_path(0)
        stage = TRAIN_STAGE
        equivalent_run = directories_by_hash.setdefault(
            _hash_training_config(configs), run_directory
        )
        if equivalent_run != run_directory:
            stage, source_path = RESCORE_STAGE, equivalent_run
        jobs[run_directory] = Job(stage, protocol, seeded_overrides, run_directory, source_path)
    return sorted(jobs.values(), key=lambda job: job.stage)


def _expand_runs(path: Path) -> Iterator[tuple[str, list[str], int, Path]]:
    """Yield the protocol, overrides, seed and relative output directory of each run."""
    study_values = {
        key: value for _, contents in load_yaml_with_bases(path) for key, value in contents.items()
    }
    try:
        study = msgspec.convert(study_values, Study)
        variants = {name: study.variants[name] for name in study.only or study.variants}
    except (msgspec.ValidationError, KeyError) as error:
        raise InputError(f"{path} is not a valid study: {error}") from None
    run_counts = (len(v.protocols or study.protocols) * len(v.seeds) for v in variants.values())
    if sum(run_counts) * math.prod(map(len, study.sweep.values())) > MAX_RUNS:
        raise InputError(f"{path} exceeds the limit of {MAX_RUNS:,} runs")
    for (variant_name, variant), *values in product(variants.items(), *study.sweep.values()):
        sweep_values = dict(zip(study.sweep, values, strict=True))
        preset_args = [arg for preset in variant.presets for arg in load_preset_overrides(preset)]
        for protocol, seed in product(variant.protocols or study.protocols, variant.seeds):
            groups = [variant.keys, variant.changes.get(protocol, {}), sweep_values]
            overrides = preset_args + [
                arg for group in groups for arg in format_overrides(group, path)
            ]
            parts = *Path(protocol).parts[-2:], *(str(v) for v in values if v != []), variant_name
            relative_path = Path(*(re.sub(r"[^\w+=-]", "_", part) for part in parts), f"seed{seed}")
            yield protocol, overrides, seed, relative_path


def run_jobs(jobs: Sequence[Job]) -> list[Path]:
    """Run `jobs` in order and return their output directories, excluding the base models."""
    for job_number, job in enumerate(jobs, 1):
        logger.info("\nRun %d of %d: %s", job_number, len(jobs), job.output_directory)
        job.run()
    return [job.output_directory for job in jobs if job.stage != BASE_STAGE]


def format_shell_script(jobs: Sequence[Job], options: Sequence[str]) -> str:
    """Return a shell script with one command per job, each followed by `options`."""
    lines = ["# Commands in one section can run in parallel, after the previous sections finish."]
    for stage, title in enumerate(STAGE_TITLES):
        commands = [
            shlex.join([*job.build_command(), *options]) for job in jobs if job.stage == stage
        ]
        lines += ["", f"# {title}", *commands] if commands else []
    return "\n".join(lines)


def _hash_training_config(configs: Sequence[CfgNode]) -> str:
    """Return a hash that is equal for sequences of step configs that train the same weights."""
    defaults, non_default_values = select_config_values(get_config()), []
    for cfg in configs:
        data_keys = ["DATASETS.TRAIN", "CONT.ORDER", "CONT.BASE_CLS", "MODEL.WEIGHTS"]
        values = get_training_config(cfg) | select_config_values(
            cfg, data_keys + ["CONT.INC_CLS"] * bool(cfg.CONT.TASK)
        )
        # Omit default values, so that adding a config key does not change existing hashes.
        non_default_values.append(
            {key: value for key, value in values.items() if value != defaults[key]}
        )
    return hashlib.sha256(json.dumps(non_default_values, sort_keys=True).encode()).hexdigest()[:12]
