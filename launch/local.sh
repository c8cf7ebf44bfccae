#!/usr/bin/env bash
# Runs meshtrain as several hosts on this machine, joined over loopback.
#
# Usage: local.sh [--processes=2] [--devices=1] [--port=8476] [--dry-run] -- MESHTRAIN_FLAGS...
#
# Each process has --devices simulated CPU devices. SIGTERM or Ctrl-C saves a checkpoint.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

processes=2 devices=1 port=8476 started=()
read_options 'processes devices port' "$@"
[[ $processes =~ ^[1-9][0-9]*$ ]] || fail '--processes takes a number'

for ((index = 0; index < processes; index++)); do
  command=(meshtrain "${arguments[@]}" "--cpu_devices=$devices"
    "--coordinator_address=127.0.0.1:$port" "--process_count=$processes" "--process_index=$index")
  if $dry_run; then
    quoted "${command[@]}"
  else
    "${command[@]}" &
    started+=($!)
  fi
done
trap 'kill -TERM "${started[@]}"' TERM INT
wait_for "${started[@]}"
