# shellcheck shell=bash disable=SC2034,SC2154
# Checks and packs a job on this machine, before anything is rented. It shares the caller's variables.

python=${MESHTRAIN_PYTHON:-python3}
wheel='' files='' extras='' requirements='' no_check=false hardware='' model_dir=''

check_paths() {
  [[ ! $files || -d $files ]] || fail "--files=$files is not a folder"
  [[ ! $wheel || (-f $wheel && $wheel == *.whl) ]] || fail "--wheel=$wheel is not a .whl file"
  [[ ! $requirements || -f $requirements ]] || fail "--requirements=$requirements is not a file"
  [[ $extras =~ ^[a-z0-9,]*$ ]] || fail '--extras takes names, as in --extras=wandb,eval'
}

# Prints the value that meshtrain's flags give to one of these names; the first name wins.
flag_value() {
  local flag word before='' value=''
  for flag in "$@"; do
    for word in "${arguments[@]}"; do
      [[ $word != "$flag="* ]] || value=${word#*=}
      [[ $before != "$flag" ]] || value=$word
      before=$word
    done
    [[ ! $value ]] || break
  done
  value=${value#[\'\"]}
  printf '%s\n' "${value%[\'\"]}"
}

# Refuses a path that would lie in the job's own folder on a worker.
check_outlives_install() {
  if [[ $2 != *://* && ($2 != [/~]* || $2/ == */meshtrain-job/*) ]]; then
    fail "$1 is ${2:-missing}, so the results would be in a folder that install deletes." \
      "Name a bucket, as in $1=gs://my-bucket/run, or a shared folder by its absolute path."
  fi
  [[ $2 == *://* ]] || say "$1 is not in a bucket. It is lost with the pod, unless it is on a mount."
}

check_flags() {
  local output_file found needed
  model_dir=$(flag_value --model_dir --gin.MODEL_DIR)
  if [[ $no_check == true || ($action == run && ! $files) ]]; then
    : # Without --files, run cannot know what install has copied.
  elif "$python" -P -c 'import importlib.util as u; assert u.find_spec("meshtrain")' 2>/dev/null; then
    say 'checking the flags and the gin files'
    mkdir "$scratch/empty"
    (cd -- "${files:-$scratch/empty}" && JAX_PLATFORMS=cpu "$python" -B -P "$here/check_flags.py" \
      "$hardware" "$env" "$scratch/answers" "${arguments[@]}") ||
      fail 'the job would fail. If it needs what only the workers have, add --no-check.'
    { read -r found && read -r needed; } <"$scratch/answers"
    model_dir=${model_dir:-$found} extras+=${needed:+${extras:+,}$needed}
  else
    say "the gin files are NOT checked, because meshtrain is not installed for $python"
  fi
  check_outlives_install --model_dir "$model_dir"
  output_file=$(flag_value --output_file)
  [[ ! $output_file ]] || check_outlives_install --output_file "$output_file"
}

# Fills $scratch/bundle with meshtrain, --files and the list of what to install.
pack() {
  local bundle=$scratch/bundle
  mkdir "$bundle"
  if [[ $wheel ]]; then
    cp -- "$wheel" "$bundle"
  elif [[ ${here##*/} == launch ]]; then
    perform python3 -m pip wheel --quiet --no-deps "--wheel-dir=$bundle" "$here/.."
  else
    perform "$python" -P "$here/repack.py" "$bundle"
  fi
  if [[ $files ]]; then ln -s "$(cd -- "$files" && pwd)" "$bundle/files"; else mkdir "$bundle/files"; fi
  cat -- "${requirements:-/dev/null}" >"$bundle/requirements.txt"
  printf '%s\n' "$1${extras:+,$extras}" >"$bundle/extras"
}
