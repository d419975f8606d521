# Sourced by the scripts in this directory: builds .venv from a lock file, and does nothing when it is current.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$repo/.venv

find_python() {
  local name
  for name in python3 python3.14 python3.13 python3.12 python3.11; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      command -v "$name"
      return
    fi
  done
  echo "cni-agent needs Python 3.11 or later on PATH" >&2
  return 1
}

pip_install() {
  if command -v uv >/dev/null; then
    uv pip install --quiet --compile-bytecode --python "$venv/bin/python" "$@"
  else
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
  fi
}

# once NAME FINGERPRINT COMMAND...: run the command unless it already succeeded with this fingerprint.
once() {
  local stamp=$venv/.$1.stamp fingerprint=$2
  shift 2
  [ "$(cat "$stamp" 2>/dev/null)" = "$fingerprint" ] && return
  "$@"
  echo "$fingerprint" >"$stamp"
}

# prepare_env LOCK_FILE
prepare_env() {
  local python sources
  if ! "$venv/bin/python" -c '' 2>/dev/null || [ ! -e "$venv/.created.stamp" ]; then
    python=$(find_python)
    echo "Setting up $venv" >&2
    if command -v uv >/dev/null; then
      uv venv --quiet --clear --seed --python "$python" "$venv"
    else
      "$python" -m venv --clear "$venv"
    fi
    touch "$venv/.created.stamp"
  fi
  once "$1" "$(cksum <"$repo/$1")" pip_install --require-hashes -r "$repo/$1"
  sources=$(cd "$repo" && find pyproject.toml hatch_build.py cni_agent/_plugin \
    \( -name '*.[ch]' -o -name '*.toml' -o -name hatch_build.py \) -exec cat {} + | cksum)
  [ -e "$repo/cni_agent/_plugin/istio-cni" ] || rm -f "$venv/.project.stamp"
  once project "$repo $sources" pip_install --no-deps --force-reinstall -e "$repo"
}
