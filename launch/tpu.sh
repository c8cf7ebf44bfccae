#!/usr/bin/env bash
# Runs meshtrain on a TPU pod, through gcloud's queued resources.
#
# Usage: tpu.sh ACTION --name=NAME --zone=ZONE [OPTIONS] [--dry-run] [-- MESHTRAIN_FLAGS...]
#
#   create    Asks for the pod and waits for it: --type=v5litepod-16 [--spot] [--runtime=VERSION]
#   install   Installs on every worker: [--wheel=FILE, else this checkout] [--files=DIR of yours]
#   run       Runs on every worker, in the copy of --files. The job outlives the connection.
#   persist   Does all three, and again after each preemption, until the job ends.
#   logs      Shows the end of every worker's log.
#   delete    Deletes the pod. It is billed until then.
#
# --model_dir must be a bucket or another folder that all the workers share and that outlives them.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

action=${1:---help}
[[ $action == -* ]] || shift
name='' zone='' type='' spot=false runtime='' wheel='' files='' poll=30
read_options 'name zone type spot runtime wheel files poll' "${@:-$action}"
[[ $name && $zone ]] || fail 'give --name and --zone'

queue() { perform gcloud compute tpus queued-resources "$1" "$name" "--zone=$zone" "${@:2}"; }
on_workers() { perform gcloud compute tpus tpu-vm ssh "$name" "--zone=$zone" --worker=all "--command=$1"; }
to_workers() { perform gcloud compute tpus tpu-vm scp --recurse "$1" "$name:$2" "--zone=$zone" --worker=all; }
state() { if $dry_run; then echo "$1"; else queue describe '--format=value(state.state)' || true; fi; }

create() {
  local default=tpu-ubuntu2204-base options=() now
  case $type in
    '') fail 'give --type, as in --type=v5litepod-16' ;;
    v5litepod-*) default=v2-alpha-tpuv5-lite ;;
    v5p-*) default=v2-alpha-tpuv5 ;;
    v6e-*) default=v2-alpha-tpuv6e ;;
  esac
  [[ $spot == false ]] || options=(--spot)
  queue create "--node-id=$name" "--accelerator-type=$type" "--runtime-version=${runtime:-$default}" "${options[@]}"
  await
}

await() {
  until now=$(state ACTIVE) && [[ $now == ACTIVE ]]; do
    [[ $now != FAILED && $now != SUSPENDED ]] || fail "$name is $now; delete it, and try again"
    sleep "$poll"
  done
}

install() {
  if [[ ! $wheel ]]; then
    local built
    built=$(mktemp -d)
    perform python3 -m pip wheel --quiet --no-deps "--wheel-dir=$built" "$(dirname "$0")/.."
    wheel=$(echo "$built"/meshtrain-*.whl)
  fi
  on_workers 'rm -rf ~/meshtrain-job/files && mkdir -p ~/meshtrain-job'
  to_workers "$wheel" meshtrain-job/
  [[ ! $files ]] || to_workers "$files" meshtrain-job/files
  # The image's own Python is too old, so uv brings another.
  on_workers "cd ~/meshtrain-job && mkdir -p files && python3 -m pip install --quiet --user uv &&
    python3 -m uv venv --clear --python=3.12 venv &&
    python3 -m uv pip install --compile-bytecode --python=venv $(quoted "./${wheel##*/}[tpu]")"
}

run() {
  local job
  job="$(quoted ../venv/bin/meshtrain --multihost "${arguments[@]}"); echo \$? > ../status"
  on_workers "cd ~/meshtrain-job/files || exit 2; echo 1 > ../status; : > ../log
    nohup sh -c $(quoted "$job") >> ../log 2>&1 < /dev/null &
    tail -n +1 -f --pid=\$! ../log; exit \$(cat ../status)"
}

delete() { queue delete --force --quiet; }

persist() {
  local status index
  while true; do
    case $(state '' 2>/dev/null) in
      '') create ;;
      SUSPENDING) sleep "$poll" && continue ;;
      SUSPENDED | FAILED) delete && create ;;
      *) await ;;
    esac
    status=0
    install && run || status=$?
    ((status)) || return 0
    sleep "$poll"
    # A job that fails on a pod that is still there would only fail again.
    [[ $(state ACTIVE) != ACTIVE || $status == 143 ]] || return "$status"
    for index in "${!arguments[@]}"; do
      [[ ${arguments[index]} != --start_over ]] || unset 'arguments[index]'
    done
    echo "$name was preempted; starting again." >&2
  done
}

case $action in
  create | install | run | persist | delete) "$action" ;;
  logs) on_workers 'tail -n 40 ~/meshtrain-job/log' ;;
  *) fail "there is no action $action; see --help" ;;
esac
