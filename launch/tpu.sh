#!/usr/bin/env bash
# Runs meshtrain on a TPU pod, through gcloud's queued resources.
#
# Usage: tpu.sh ACTION --name=NAME --zone=ZONE [OPTIONS] [--dry-run] [-- MESHTRAIN_FLAGS...]
#
#   create    Asks for the pod and waits for it: --type=v5e-16 [--slices=1] [--spot]
#             [--runtime=VERSION] [--create-flag=FLAG for gcloud, such as --reserved; repeatable]
#   install   Installs on every worker: [--wheel=FILE, else this meshtrain] [--files=DIR of yours]
#             [--extras=wandb,...] [--requirements=FILE of further packages]
#   run       Runs on every worker, in the copy of --files: [--env=NAME,... of this shell]
#             The job outlives the connection. If it is running already, this attaches to it.
#   persist   Does all three, and again after each preemption, until the job ends. It restarts a
#             failed job while its checkpoints advance. Then it deletes the pod, unless --keep.
#   logs      Shows the end of every worker's log.
#   stop      Makes the job save a checkpoint and end.
#   delete    Deletes the pod. It is billed until then.
#
# --ssh-flag=FLAG goes to gcloud's ssh and scp, as in --ssh-flag=--internal-ip.
# The flags and gin files are checked on this machine first, unless you add --no-check.
# --model_dir must be a bucket or another folder that all the workers share and that outlives them.
set -euo pipefail
here=$(cd -- "$(dirname "$0")" && pwd -P)
# shellcheck source=launch/common.sh
source "$here/common.sh"
# shellcheck source=launch/job.sh
source "$here/job.sh"
# shellcheck source=launch/tpu_checks.sh
source "$here/tpu_checks.sh"

action=${1:---help}
[[ $action == -* ]] || shift
name='' zone='' type='' slices=1 spot=false runtime='' keep=false poll=30
read_options 'name zone type slices spot runtime create_flag ssh_flag wheel files extras requirements env keep no_check poll' "${@:-$action}"
[[ $name =~ ^[A-Za-z][A-Za-z0-9_-]*$ && $zone =~ ^[a-z][a-z0-9-]*$ ]] ||
  fail 'give --name and --zone, of letters, digits and hyphens'
[[ $poll =~ ^[0-9]+(\.[0-9]+)?$ ]] || fail '--poll takes a number of seconds'

# What must outlast both the pod and this script.
memory=${XDG_STATE_HOME:-$HOME/.local/state}/meshtrain/$zone/$name
scratch=$(mktemp -d)
nodes=() job='' may_be_billed=false
most_tries=60 # To reach the workers of a pod that has no job yet.

on_exit() {
  rm -rf "$scratch"
  if $may_be_billed && ! $dry_run; then
    # One line, since the workers' logs may still be arriving.
    say "$name is still billed for as long as it exists. To delete it: $(dry_run=true delete)"
  fi
}
trap on_exit EXIT

# The pod

queue() { perform gcloud compute tpus queued-resources "$1" "$name" "--zone=$zone" "${@:2}"; }

# Prints the queued resource's state; or ABSENT; or UNKNOWN, if gcloud cannot say.
state() {
  if $dry_run; then
    if [[ -e $scratch/created ]]; then echo ACTIVE; else echo ABSENT; fi
  elif ! queue describe '--format=value(state.state)' 2>"$scratch/error"; then
    if grep -q NOT_FOUND "$scratch/error"; then echo ABSENT; else cat "$scratch/error" >&2 && echo UNKNOWN; fi
  fi
}

request() {
  local options=("--node-id=$name")
  # Cloud TPU gives these nodes the MEGASCALE_ settings from which JAX finds the other slices.
  ((slices == 1)) || options=("--node-count=$slices" "--node-prefix=$name")
  [[ $spot == false ]] || options+=(--spot)
  may_be_billed=true
  touch "$scratch/created"
  remember rented-by "$action"
  $dry_run || rm -f "$memory/has-run"
  queue create "${options[@]}" "--accelerator-type=$type" "--runtime-version=$runtime" "${create_flags[@]}" && return
  [[ $(state) == ABSENT ]] || return 1
  may_be_billed=false
  fail "gcloud did not create $name"
}

create() {
  local now
  request
  until now=$(state) && [[ $now == ACTIVE ]]; do
    case $now in FAILED | SUSPENDED | ABSENT) fail "$name is $now; delete it, and try again" ;; esac
    sleep "$poll"
  done
}

delete() { queue delete --force --quiet; }

# Ends a persist's rental. The workers' logs go to the run's folder first.
release() {
  [[ $action == persist ]] || return 0
  ((${#nodes[@]} == 0)) || on_workers keep_log "$model_dir" || say 'not every log could be kept'
  if [[ $keep == true ]] || ! { $dry_run || grep -qsx persist "$memory/rented-by"; }; then
    return 0
  elif [[ $model_dir != *://* && -e $memory/has-run ]]; then
    say "$name is kept, since --model_dir is in no bucket and may be on its disk"
  else
    say "deleting $name; --keep would keep it"
    until [[ $(state) == ABSENT ]] || delete; do sleep "$poll"; done
    may_be_billed=false
  fi
}

give_up() {
  say "$@"
  release
  exit 2
}

# Returns once the pod is active, whatever has become of it.
acquire() {
  local now
  until now=$(state) && [[ $now == ACTIVE ]]; do
    case $now in
      ABSENT) request && continue ;;
      SUSPENDED | FAILED) delete || true ;;
    esac
    sleep "$poll"
  done
}

# Its workers

# A slice is a node: NAME if there is one, and else NAME-0, NAME-1 and so on.
find_nodes() {
  local found=$name
  if ! $dry_run; then
    found=$(queue describe '--format=value(tpu.nodeSpec[].nodeId)') || return
  elif ((slices > 1)); then
    found=$(seq -s ';' -f "$name-%g" 0 $((slices - 1)))
  fi
  IFS=';' read -ra nodes <<<"${found:-$name}"
}

# tpu_vm SUFFIX ARGUMENTS... calls gcloud for all nodes at once, with the node and SUFFIX last.
tpu_vm() {
  local target targets=("${nodes[@]/%/$1}") command=(gcloud compute tpus tpu-vm "${@:2}" "${ssh_flags[@]}" "--zone=$zone")
  if $dry_run; then
    for target in "${targets[@]}"; do quoted "${command[@]}" "$target"; done
  else
    printf '%s\0' "${targets[@]}" | xargs -0 -n 1 -P "${#targets[@]}" "${command[@]}"
  fi
}

send() { tpu_vm :meshtrain-job/ scp --worker=all "$1"; }

# Runs an action of tpu_worker.sh on `workers`, and keeps what they print in $scratch/answers.
on_workers() {
  local script='TEXT_OF_tpu_worker.sh'
  $dry_run || script=$(<"$here/tpu_worker.sh")
  # Without these flags, ssh waits for hours on a worker that has vanished.
  tpu_vm '' ssh "--worker=${workers:-all}" --ssh-flag=-oServerAliveInterval=30 \
    --ssh-flag=-oConnectTimeout=30 "--command=$(quoted bash -c "$script" tpu_worker.sh "$@")" |
    tee "$scratch/answers" | { grep -av --line-buffered '^worker: ' || true; }
}

on_first_worker() {
  local first=${nodes[0]}
  local workers=0 nodes=("$first")
  on_workers "$@"
}

answers() { sed -n "s/^worker: $1 *//p" "$scratch/answers"; }

# Runs a command that needs a connection. Under persist, tries until it works or the pod is lost.
insist() {
  local failure now tries=0
  until : >"$scratch/answers" && "$@"; do
    failure=$(answers failed: | sort -u)
    now=ACTIVE
    # A preemption makes commands fail too, and takes a moment to show.
    [[ $action != persist ]] || { sleep "$poll" && now=$(state); }
    [[ $now == ACTIVE || $now == UNKNOWN ]] || return 1
    [[ ! $failure || $now == UNKNOWN ]] || { [[ $failure == *job\ is\ running* ]] && fail "$failure"; } || give_up "$failure"
    if [[ $action != persist ]]; then
      say "cannot reach every worker of $name. A job that has started goes on; run attaches to it."
      exit 255
    fi
    [[ $now == UNKNOWN || -e $memory/has-run ]] || ((++tries < most_tries)) ||
      give_up "the workers of $name have not answered in $most_tries tries"
    say "cannot reach every worker of $name, which is billed meanwhile; trying again"
  done
}

# Installing

# Packs meshtrain and --files once, so that every pod of one persist gets the same.
pack_once() {
  pack tpu
  COPYFILE_DISABLE=1 perform tar -chf "$scratch/bundle.tar" -C "$scratch/bundle" .
}

install() {
  local versions=$memory/versions.txt
  [[ $job != running ]] || fail "a job is running on $name; stop it before you install"
  insist send "$scratch/bundle.tar" || return
  if [[ ! -s $versions ]]; then
    insist on_first_worker resolve || return
    remember versions.txt "$(answers version)"
  fi
  say "installing the versions in $versions; remove that file to get the newest"
  insist send "$versions" && insist on_workers install "$versions"
}

remember() {
  $dry_run || { mkdir -p "$memory" && printf '%s\n' "$2" >"$memory/$1"; } ||
    fail "cannot write in $memory; set XDG_STATE_HOME to another folder"
}

# The job

resuming_flags=()
for word in "${arguments[@]}"; do [[ $word == --start_over ]] || resuming_flags+=("$word"); done
checksum=$(quoted "${resuming_flags[@]}" | cksum | tr ' ' -)

# Sets `job` to running, stopped, interrupted (or never started), or the status it ended with.
survey() {
  insist find_nodes && insist on_workers status || return
  if $dry_run; then
    job=0
  elif [[ $(answers running) ]]; then
    job=running running_checksums=$(answers running | sort -u)
  elif grep -qx 'worker: stopped' "$scratch/answers"; then
    job=stopped
  elif grep -qxE 'worker: (absent|ended 143)' "$scratch/answers"; then
    job=interrupted
  else
    job=$(answers ended | sort -n | tail -n 1)
  fi
}

# $memory/unfinished names a job that has begun and not ended, which --start_over must not erase.
start() {
  local id flags=("${arguments[@]}")
  id=$(date +%s)-$$-$RANDOM
  ((${#flags[@]})) || fail "no job is running on $name; give meshtrain's flags after --, or see logs"
  if ((${#flags[@]} > ${#resuming_flags[@]})) && grep -qsx "$checksum" "$memory/unfinished"; then
    say "this job has begun before, so it resumes. For --start_over to apply, remove $memory/unfinished"
    flags=("${resuming_flags[@]}")
  fi
  if [[ $env ]]; then
    (umask 077 && exports >"$scratch/exports-$id")
    insist send "$scratch/exports-$id" || return
  fi
  remember unfinished "$checksum"
  remember has-run ''
  insist on_workers start "$id" "$checksum" "${flags[@]}" && job=running
}

attach() {
  if ((${#arguments[@]})); then
    [[ $running_checksums == "$checksum" ]] ||
      fail "$name is running a job with other flags. Attach to it with run and no flags, or stop it."
    remember unfinished "$checksum"
  fi
  say "attaching to the job that is running on $name"
}

# Starts the job unless it is running, and shows its log until it ends.
run() {
  if [[ $job == running ]]; then attach; else start || return; fi
  while [[ $job == running ]]; do
    insist on_workers follow && survey || return
  done
}

forget_job() { $dry_run || rm -f "$memory/unfinished"; }

# Exits with the job's status.
finish() {
  [[ $job == interrupted ]] || forget_job
  case $job in
    0) ;;
    stopped | interrupted) say "the job was $job" && exit 143 ;;
    *) say "the job failed with status $job" && exit "$job" ;;
  esac
}

# Sets `step` to that of the latest checkpoint, if the first worker can tell.
find_step() {
  insist on_first_worker latest_step "$model_dir" || return
  step=$(answers step)
}

persist() {
  local now step before
  while true; do
    acquire
    if survey && { [[ $job == running ]] || install; } && find_step && before=$step && run; then
      case $job in 0 | stopped) break ;; esac
      until sleep "$poll" && now=$(state) && [[ $now != UNKNOWN ]]; do :; done
      if [[ $job != interrupted && $now == ACTIVE ]] && find_step; then
        # A job that has saved nothing new would only fail again.
        [[ $step && $step != "$before" ]] || break
        say "the job failed with status $job after saving step $step; starting it again"
        continue
      fi
    fi
    say "$name was preempted; starting again"
  done
}

check() {
  check_paths
  check_ssh_key
  exports >/dev/null
  [[ $action == run && ! $type ]] || read_type
  if [[ $action == persist ]] || ((${#arguments[@]})); then check_flags; fi
}

case $action in
  create)
    check
    create
    ;;
  install)
    check_paths
    pack_once
    survey
    install
    ;;
  run)
    check
    survey
    ! grep -qx 'worker: not installed' "$scratch/answers" || fail "use install on $name first"
    run
    finish
    ;;
  persist)
    before=$(state)
    [[ $before == ABSENT ]] || may_be_billed=true
    [[ $before != UNKNOWN ]] || fail "gcloud cannot say whether $name exists"
    check
    pack_once
    persist
    [[ $job == stopped ]] || release
    finish
    ;;
  logs) insist find_nodes && insist on_workers logs ;;
  stop) insist find_nodes && insist on_workers stop && forget_job ;;
  delete) if ! $dry_run && [[ $(state) == ABSENT ]]; then say "$name does not exist"; else delete; fi ;;
  *) fail "there is no action $action; see --help" ;;
esac
