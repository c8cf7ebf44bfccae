#!/usr/bin/env bash
# Runs meshtrain under Slurm, from a batch script or a shell.
#
# Usage: slurm.sh [--nodes=1] [--gpus-per-node=8] [--tasks-per-node=N] [--cpus-per-task=N]
#                 [--dry-run] -- MESHTRAIN_FLAGS...
#
# There is one process for each GPU. With a lower --tasks-per-node, they share the GPUs evenly.
# In an allocation the processes share its CPUs equally. Outside one, each asks for 4 a GPU.
# Give srun any other option through its environment, as in SLURM_PARTITION=gpu. In a batch script,
# "#SBATCH --signal=TERM@120" saves a checkpoint two minutes before the time limit.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=${SLURM_JOB_NUM_NODES:-1} gpus_per_node=8 tasks_per_node='' cpus_per_task=${SRUN_CPUS_PER_TASK:-}
read_options 'nodes gpus_per_node tasks_per_node cpus_per_task' "$@"
[[ $gpus_per_node =~ ^[1-9][0-9]*$ ]] || fail '--gpus-per-node takes a number'
tasks_per_node=${tasks_per_node:-$gpus_per_node}
if [[ ! $tasks_per_node =~ ^[1-9][0-9]*$ ]] || ((gpus_per_node % tasks_per_node)); then
  fail "--tasks-per-node takes a number that divides the $gpus_per_node GPUs of a node"
fi

if [[ ! $cpus_per_task && ${SLURM_JOB_CPUS_PER_NODE:-} ]]; then
  # Slurm writes 72(x2),36 for two nodes of 72 CPUs and one of 36.
  fewest=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sed 's/(.*//' | sort -n | sed -n 1p)
  cpus_per_task=$((fewest > tasks_per_node ? fewest / tasks_per_node : 1))
  ((cpus_per_task > 1)) ||
    say 'each process has one CPU to read data and to compile; add "#SBATCH --cpus-per-gpu=8"'
fi

# These would reach srun from "#SBATCH --gpus-per-task", and hide a node's other GPUs from each task.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND

command=(srun "--nodes=$nodes" "--ntasks-per-node=$tasks_per_node" "--gpus-per-node=$gpus_per_node"
  "--cpus-per-task=${cpus_per_task:-$((4 * gpus_per_node / tasks_per_node))}"
  meshtrain --multihost "${arguments[@]}")
if $dry_run; then quoted "${command[@]}"; else exec "${command[@]}"; fi
