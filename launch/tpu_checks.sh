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
      hardware=$chip-${size}x$slices
      ;;
    v4 | v5p)
      ((size % 8 == 0)) || fail "there is no $type: the name counts cores, and a host has 8"
      hardware=$chip-${size}x$slices
      ;;
  esac
  type=$chip-$size hardware=${hardware%x1}
}

# gcloud's own check comes with its first copy, when the pod is billed already.
check_ssh_key() {
  local flag held key=~/.ssh/google_compute_engine
  for flag in "${ssh_flags[@]}"; do [[ $flag != --ssh-key-file=* ]] || key=${flag#*=}; done
  key=${key/#\~/$HOME}
  if held=$(ssh-add -l 2>/dev/null); then
    [[ -e $key ]] || fail "gcloud needs its key in your ssh agent. Run: $(quoted ssh-keygen -t rsa -f "$key") && $(quoted ssh-add "$key")"
    [[ $held == *"$(ssh-keygen -lf "$key" | cut -d' ' -f2)"* ]] ||
      fail "your ssh agent has keys, but not gcloud's. Run: $(quoted ssh-add "$key")"
  elif [[ -e $key ]] && ! ssh-keygen -y -P '' -f "$key" >/dev/null 2>&1; then
    fail "gcloud's key has a passphrase, which no one would be there to type. Run: $(quoted ssh-add "$key")"
  fi
}
