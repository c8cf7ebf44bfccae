#!/usr/bin/env bash
# Hands meshtrain to SkyPilot as a managed job, on Kubernetes or any cloud that `sky check` shows.
#
# Usage: sky.sh --name=NAME --gpus=H100:8 [--nodes=1] [--infra=aws/us-east-1] [--spot] [--files=DIR]
#               [--extras=wandb,...] [--requirements=FILE] [--wheel=FILE] [--env=NAME,...]
#               [--sky-flag=FLAG; repeatable] [--no-check] [--dry-run] -- MESHTRAIN_FLAGS...
#
# SkyPilot rents the nodes, starts the job again after a preemption, and releases them at its end.
# --model_dir must be a bucket, or a volume that every node mounts. --dry-run prints the task.
set -euo pipefail
here=$(cd -- "$(dirname "$0")" && pwd -P)
# shellcheck source=launch/common.sh
source "$here/common.sh"
# shellcheck source=launch/job.sh
source "$here/job.sh"

name='' gpus='' nodes=1 infra='' spot=false action=sky
read_options 'name gpus nodes infra spot files extras requirements wheel env sky_flag no_check' "$@"
[[ $name =~ ^[A-Za-z][A-Za-z0-9_-]*$ ]] || fail 'give --name, of letters, digits and hyphens'
[[ $gpus =~ ^[A-Za-z0-9-]+(:[1-9][0-9]*)?$ ]] || fail "give each node's GPUs, as in --gpus=H100:8"
[[ $nodes =~ ^[1-9][0-9]*$ ]] || fail '--nodes takes a number'
for word in "${arguments[@]}"; do
  [[ $word != --start_over ]] || fail '--start_over would erase the run at each recovery; use another --model_dir'
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

check_paths
exports >/dev/null
check_flags
pack cuda >&2
rm -r "$scratch/bundle/files" # SkyPilot copies --files itself, as the working folder.

# A recovery installs the versions that the launch did.
setup="python3 -m pip install --quiet uv && python3 -m uv venv --quiet --clear --python=3.12 ~/meshtrain-venv &&
python3 -m uv pip install --quiet --python ~/meshtrain-venv --exclude-newer=$(date -u +%Y-%m-%dT%H:%M:%SZ) \
\"\$(echo ~/meshtrain-bundle/*.whl)[$(<"$scratch/bundle/extras")]\" --requirement ~/meshtrain-bundle/requirements.txt"
run="exec ~/meshtrain-venv/bin/meshtrain $(quoted "${arguments[@]}")"
# shellcheck disable=SC2016
((nodes == 1)) || run+=' --process_count="$SKYPILOT_NUM_NODES" --process_index="$SKYPILOT_NODE_RANK" \
--coordinator_address="$(head -n 1 <<<"$SKYPILOT_NODE_IPS"):8476"'

# JSON is YAML too. With no character escaped, it reads the same as both.
"$python" - "$name" "$gpus" "$nodes" "$infra" "$spot" "$files" "$scratch/bundle" "$setup" "$run" >"$scratch/task.yaml" <<'END'
import json, os, sys

name, gpus, nodes, infra, spot, files, bundle, setup, run = sys.argv[1:]
resources = {"accelerators": gpus, "use_spot": spot == "true", **({"infra": infra} if infra else {})}
resources["job_recovery"] = {"max_restarts_on_errors": 3}
task = {"name": name, "num_nodes": int(nodes), "resources": resources}
task |= {"workdir": os.path.abspath(files)} if files else {}
task |= {"file_mounts": {"~/meshtrain-bundle": bundle}, "setup": setup, "run": run}
sys.stdout.buffer.write(json.dumps(task, indent=2, ensure_ascii=False).encode() + b"\n")
END

# Given a name alone, sky takes the value from this shell.
IFS=, read -ra secrets <<<"$env"
$dry_run && cat "$scratch/task.yaml"
perform sky jobs launch "${secrets[@]/#/--secret=}" "${sky_flags[@]}" "$scratch/task.yaml"
