"""The shell script that submits the jobs of a study to SLURM."""

import shlex
from collections.abc import Sequence

from adapt.config_keys import get_default_values
from adapt.workflows.study import STAGE_TITLES, Job

SIGNAL_SECONDS = 300  # before the time limit
MAX_REQUEUE_COUNT = 100  # ends a job whose time limit is too short for any progress

# The body of each job, whose arguments are the `adapt` command. SLURM does not requeue a job that
# exits at its time limit, and it kills the rest of a job once this shell has exited.
_JOB_SCRIPT = f"""\
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  echo "adapt: a job of a study runs on one node, but this one has $SLURM_JOB_NUM_NODES" >&2
  exit 1
fi
unset SLURM_STEP_NUM_TASKS  # inherited if srun started the submitting shell
is_near_limit=false
"$@" --num-gpus "${{SLURM_GPUS_ON_NODE:-1}}" &
pid=$!
trap 'is_near_limit=true; kill $pid' USR1
trap 'kill $pid' TERM
# A signal interrupts `wait`, while adapt still saves its checkpoint.
while wait $pid; status=$?; kill -0 $pid 2>/dev/null; do :; done
if $is_near_limit && [ $status -ne 0 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {MAX_REQUEUE_COUNT} ]
then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""
_PREAMBLE = """\
#!/usr/bin/env bash
# This script's arguments go to sbatch, for example: --gpus 2 --time 2-0
set -euo pipefail
options=(--parsable --nodes=1 --ntasks=1 --kill-on-invalid-dep=yes
  --requeue --open-mode=append --signal=B:USR1@{signal_seconds} "$@")
gpu_pattern=' (-G|--gpus|--gres[= ][^ ]*gpu)'
cpu_pattern=' (-c|--cpus-per-)'
{default_gpus}if [[ ! " $*" =~ $cpu_pattern ]]; then
  [[ " ${{options[*]}}" =~ $gpu_pattern ]] && unit=gpu || unit=task
  options+=("--cpus-per-$unit={cpu_count}")
fi
read -rd '' job_script <<'END' || true
{job_script}END
dependency=
submit_job() {{
  job=$(sbatch "${{options[@]}}" $dependency --wrap "set -- $1"$'\\n'"$job_script")
  ids+=":${{job%%;*}}"
}}"""


def format_sbatch_script(jobs: Sequence[Job], num_gpus: int) -> str:
    """Return a shell script that submits each job to SLURM, to start after the previous stage.

    A job uses all of its GPUs. It requests `num_gpus`, if that is above 1, unless the script's
    arguments request GPUs.
    """
    default_gpus = f'[[ " $*" =~ $gpu_pattern ]] || options+=(--gpus={num_gpus})\n'
    preamble = _PREAMBLE.format(
        signal_seconds=SIGNAL_SECONDS,
        default_gpus=default_gpus if num_gpus > 1 else "",
        cpu_count=1 + get_default_values()["DATALOADER.NUM_WORKERS"],
        job_script=_JOB_SCRIPT,
    )
    lines = [preamble]
    for stage, title in enumerate(STAGE_TITLES):
        commands = [shlex.join(job.build_command()) for job in jobs if job.stage == stage]
        submissions = [f"submit_job {shlex.quote(command)}" for command in commands]
        if commands:
            lines += ["", f"# {title}", "ids=", *submissions, "dependency=--dependency=afterok$ids"]
    return "\n".join(lines)
