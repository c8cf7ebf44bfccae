# shellcheck shell=bash disable=SC2034,SC2154
# What tpu.sh finds out on this machine, before a pod is rented. It shares tpu.sh's variables.

# Turns --type into gcloud's spelling. Sets the runtime, and `hardware`: the planner's name for all
# the slices together, if it knows the chip.
read_type() {
  local chip=${type%-*} size=${type##*-}
  [[ $slices =~ ^[1-9][0-9]*$ ]] || fail '--slices takes a number'
  [[ $type ]] || fail 'give --type, as in --type=v5e-16'
  [[ $type =~ ^[a-z0-9]+-[1-9][0-9]*$ ]] || fail "--type=$type is not a chip and a count, as in v5e-16"
  case $chip in
    v5e | v5litepod) chip=v5litepod runtime=${runtime:-v2-alpha-tpuv5-lite} ;;
    v5p) runtime=${runtime:-v2-alpha-tpuv5} ;;
    v6e) runtime=${runtime:-v2-alpha-tpuv6e} ;;
    v2 | v3 | v4) runtime=${runtime:-tpu-ubuntu2204-base} ;;
    *) [[ $runtime ]] || fail "--type=$type is not a v4, v5e, v5p or v6e; another TPU needs --runtime" ;;
  esac
  case $chip in
    v5litepod | v6e)
      if ((size % 256 == 0)); then slices=$((slices * size / 256)) size=256; fi
      [[ ' 1 4 8 16 32 64 128 256 ' == *" $size "* ]] ||
        fail "there is no $type: a slice has 1, 4, 8, 16, 32, 64, 128 or 256 chips; see --slices"
      hardware=$chip-$((size * slices))
      ;;
    v4 | v5p)
      ((size % 8 == 0)) || fail "there is no $type: the name counts cores, and a host has 8"
      hardware=$chip-$((size * slices))
      ;;
  esac
  type=$chip-$size
}

check_paths() {
  [[ ! $files || -d $files ]] || fail "--files=$files is not a folder"
  [[ ! $wheel || (-f $wheel && $wheel == *.whl) ]] || fail "--wheel=$wheel is not a .whl file"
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
  local model_dir output_file
  model_dir=$(flag_value --model_dir --gin.MODEL_DIR)
  if [[ $no_check == true || ($action == run && ! $files) ]]; then
    : # Without --files, run cannot know what install has copied.
  elif "$python" -P -c 'import importlib.util as u; assert u.find_spec("meshtrain")' 2>/dev/null; then
    say 'checking the flags and the gin files'
    mkdir "$scratch/empty"
    (cd -- "${files:-$scratch/empty}" && JAX_PLATFORMS=cpu "$python" -B -P "$here/check_flags.py" \
      "$hardware" "$scratch/model_dir" "${arguments[@]}") ||
      fail 'the job would fail. If it needs what only the workers have, add --no-check.'
    model_dir=${model_dir:-$(<"$scratch/model_dir")}
  else
    say "the gin files are NOT checked, because meshtrain is not installed for $python"
  fi
  check_outlives_install --model_dir "$model_dir"
  output_file=$(flag_value --output_file)
  [[ ! $output_file ]] || check_outlives_install --output_file "$output_file"
}
