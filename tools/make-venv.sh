#!/bin/sh
# make-venv.sh PYTHON FOLDER PIP_ARGUMENTS...: a virtual environment, quiet unless something fails.
set -eu
python=$1 folder=$2
shift 2
[ -n "$python" ] || exit 1
recipe="$("$python" -c 'import sys; print(sys.version, sys.base_prefix)') $* $(cat pyproject.toml tools/peers.txt | cksum)"
if [ "$(cat "$folder/.installed" 2>/dev/null)" != "$recipe" ]; then
  echo "Installing into $folder with $("$python" --version) ..." >&2
  "$python" -m venv --clear "$folder"
  # Few of the installed modules are ever imported, and Python compiles those then.
  "$folder/bin/python" -m pip install --no-compile "$@" >"$folder/pip.log" 2>&1 || { tail -n 30 "$folder/pip.log" >&2; exit 1; }
fi
echo "$recipe" >"$folder/.installed"
