#!/usr/bin/env bash
# Runs meshtrain on several GPU hosts over ssh, as one process on each.
#
# Usage: ssh.sh --hosts=a,b,... [--folder=DIR] [--program=meshtrain] [--coordinator=ADDRESS]
#               [--port=8476] [--env=NAME,...] [--dry-run] -- MESHTRAIN_FLAGS...
#
# Each host needs --program and --folder (by default, this one's path), and all need one --model_dir.
# They reach the first at --coordinator, by default its name. SIGTERM or Ctrl-C saves a checkpoint.
# --env hands on these variables of this shell. Their values appear in no command line.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

hosts='' folder=$PWD program=meshtrain coordinator='' port=8476 started=()
read_options 'hosts folder program coordinator port env' "$@"
exported=$(exports)
IFS=, read -ra names <<<"$hosts"
((${#names[@]})) || fail 'name the hosts, as in --hosts=gpu1,gpu2'
pid_file=".meshtrain-$port.pid"

for index in "${!names[@]}"; do
  command=$(quoted "$program" "${arguments[@]}" "--process_count=${#names[@]}" \
    "--coordinator_address=${coordinator:-${names[0]#*@}}:$port" "--process_index=$index")
  command="eval \"\$(cat)\" && cd $(quoted "$folder") && exec $command"
  ((index)) || command="echo \$\$ > ~/$pid_file && $command"
  if $dry_run; then
    quoted ssh -T -- "${names[index]}" "$command"
  else
    ssh -T -- "${names[index]}" "$command" < <(printf '%s\n' "$exported") &
    started+=($!)
  fi
done
trap 'ssh -n -- "${names[0]}" "kill -TERM \$(cat ~/$pid_file)"' TERM INT
wait_for "${started[@]}"
