# shellcheck shell=bash
# The part of tpu.sh that runs on each worker. Its text is sent with every command.
#
# gcloud runs a command again when its connection drops, so each action may be repeated. gcloud's
# exit status may be its own or the command's, so answers are lines that begin with "worker:".
# A job holds job.lock for as long as it lives.
set -euo pipefail
mkdir -p ~/meshtrain-job && cd ~/meshtrain-job && chmod 700 . && : >>log

refuse() {
  echo "worker: failed: $*"
  exit 2
}

is_running() { ! flock --shared --nonblock job.lock true; }

# A repeated command may arrive while the first is still at work.
take_turn() { exec 8>turn.lock && flock 8; }

uv() { python3 -m uv "$@"; }

status() {
  [[ -x venv/bin/meshtrain && ! -e install.unfinished ]] || echo 'worker: not installed'
  if is_running; then
    echo "worker: running $(<job.flags)"
  elif [[ -e job.stopped ]]; then
    echo 'worker: stopped'
  elif [[ -s job.status ]]; then
    echo "worker: ended $(<job.status)"
  else
    echo 'worker: absent'
  fi
}

unpack() { rm -rf bundle && mkdir bundle && tar -xf bundle.tar -C bundle; }

# Runs uv in the copy of --files, from where --requirements may name a package of the user's.
with_packages() { (cd "$1" && uv "${@:2}" "$OLDPWD/bundle/requirements.txt"); }

wanted() { echo "meshtrain[$(<bundle/extras)] @ file://$(echo "$PWD"/bundle/*.whl)"; }

# Chooses a version of every package. That of uv decides which Python 3.12 it brings.
resolve() {
  take_turn
  {
    unpack && python3 -m pip install --quiet --user uv &&
      printf '%s\n' uv "$(wanted)" |
      with_packages bundle/files pip compile --quiet --python-version=3.12 --no-header \
        --no-annotate --no-emit-package=meshtrain - | sed -n 's/^[^ ]*==/worker: version &/p'
  } || refuse "cannot choose the packages' versions"
}

install() {
  take_turn
  ! is_running || refuse 'a job is running; stop it before you install'
  touch install.unfinished
  # The image's own Python is too old, so uv brings another.
  {
    unpack && rm -rf files && mv bundle/files files &&
      python3 -m pip install --quiet --user --constraint=versions.txt uv &&
      uv venv --quiet --clear --python=3.12 venv &&
      with_packages files pip install --quiet --compile-bytecode --python=../venv \
        --constraint=../versions.txt "$(wanted)" --requirement
  } || refuse "cannot install with the versions in $1"
  rm install.unfinished
}

# start ID CHECKSUM_OF_FLAGS FLAGS... starts one job for each ID, however often it is called.
start() {
  local id=$1 variables=''
  trap "refuse 'cannot start the job'" ERR
  take_turn
  ! grep -qsxF "$id" job.ids || return 0
  ! is_running || refuse 'another job is running'
  [[ ! -e exports-$id ]] || variables=$(<"exports-$id")
  rm -f exports-* job.status job.stopped job.pid
  mv log log.previous
  : >log
  echo "$2" >job.flags
  exec 9>job.lock && flock 9
  echo "$id" >>job.ids
  shift 2
  (
    trap '' HUP
    (eval "$variables" && cd files && exec ../venv/bin/meshtrain --multihost "$@") &
    echo $! >job.pid
    code=0 && wait $! || code=$?
    echo "$code" >job.status
  ) >>log 2>&1 </dev/null 8>&- &
}

follow() {
  flock --shared job.lock true >/dev/null 2>&1 &
  tail -n 100 -f --sleep-interval=0.2 --pid=$! log
}

stop() {
  if is_running; then
    touch job.stopped
    kill -TERM "$(<job.pid)" || true
    flock --shared job.lock true
  fi
}

logs() { tail -n 40 log; }

run_folder() { venv/bin/python -m meshtrain_launch.run_folder "$@"; }

latest_step() { echo "worker: step $(run_folder step "$1" || true)"; }

keep_log() { run_folder keep "$1" log; }

"$@"
