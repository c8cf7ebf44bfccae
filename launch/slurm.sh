#!/usr/bin/env bash
# Runs meshtrain under Slurm, as one process for each GPU. Call it from a batch script or a shell.
#
# Usage: slurm.sh [--nodes=1] [--gpus-per-node=8] [--dry-run] -- MESHTRAIN_FLAGS...
#
# Give srun any other option through its environment, as in SLURM_PARTITION=gpu. In a batch script,
# "#SBATCH --signal=TERM@120" saves a checkpoint two minutes before the time limit.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=${SLURM_JOB_NUM_NODES:-1} gpus_per_node=8
read_options 'nodes gpus_per_node' "$@"

command=(srun "--nodes=$nodes" "--ntasks-per-node=$gpus_per_node" "--gpus-per-node=$gpus_per_node"
  meshtrain --multihost "${arguments[@]}")
if $dry_run; then quoted "${command[@]}"; else exec "${command[@]}"; fi
