# shellcheck shell=bash
# What the launch scripts share.

dry_run=false env='' create_flags=() ssh_flags=() sky_flags=()

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

say() { printf '%s\n' "${0##*/}: $*" >&2; }

fail() {
  say "$@"
  exit 2
}

# Writes the arguments so that any POSIX shell reads them back unchanged.
quoted() {
  local word line='' escaped="'\\''"
  for word in "$@"; do
    [[ $word =~ ^[A-Za-z0-9_./:=,@+-]+$ ]] || word="'${word//\'/"$escaped"}'"
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

perform() {
  if $dry_run; then quoted "$@"; else "$@"; fi
}

# Reads --name=value into each variable named in $1. Leaves what follows -- in `arguments`.
read_options() {
  local known=" $1 " option
  shift
  while (($#)); do
    option=${1#--} && option=${option%%=*} && option=${option//-/_}
    case $1 in
      --) shift && break ;;
      -h | --help) usage && exit 0 ;;
      --dry-run) dry_run=true ;;
      --*)
        [[ $known == *" $option "* ]] || fail "there is no option ${1%%=*}; meshtrain's own go after --"
        case $1 in
          --env=*) env+=${env:+,}${1#*=} ;;
          --create-flag=*) create_flags+=("${1#*=}") ;;
          --ssh-flag=*) ssh_flags+=("${1#*=}") ;;
          --sky-flag=*) sky_flags+=("${1#*=}") ;;
          *=*) printf -v "$option" '%s' "${1#*=}" ;;
          --spot | --no-check | --keep) printf -v "$option" true ;;
          *) fail "$1 needs a value, as in $1=VALUE" ;;
        esac
        ;;
      *) fail "cannot read ${1%%=*}; write options as --name=value, and see --help" ;;
    esac
    shift
  done
  # shellcheck disable=SC2034
  arguments=("$@")
}

# Prints an `export` for each variable that --env names. These may be secrets: send the output
# through a pipe or a private file, and never put it in a command line.
exports() {
  local variable variables
  [[ ! $env =~ [^A-Za-z0-9_,] ]] ||
    fail '--env takes names alone, as in --env=HF_TOKEN,LIBTPU_INIT_ARGS; export their values first'
  IFS=, read -ra variables <<<"$env"
  for variable in "${variables[@]}"; do
    # What was given may be a value, so the message gives its beginning only.
    printenv "$variable" >/dev/null || fail "--env names ${variable:0:6}..., which is not exported here"
    quoted export "$variable=${!variable}"
  done
}

# Waits for these processes, whatever signals arrive, and returns the status of the last to fail.
wait_for() {
  local process status=0
  for process in "$@"; do
    while kill -0 "$process" 2>/dev/null; do wait "$process" || true; done
    wait "$process" || status=$?
  done
  return "$status"
}
