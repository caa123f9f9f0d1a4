#!/bin/sh
# Prints the newest Python that can run shardax, or the one of the given minor version, such as 3.11.
# It looks on PATH and then among pyenv's versions, and of equally new ones takes the first.

probe='
import ctypes, ensurepip, ssl, sys, sysconfig, venv
version = "%d.%d" % sys.version_info[:2]
stable = sys.version_info.releaselevel == "final" and not sysconfig.get_config_var("Py_GIL_DISABLED")
if sys.version_info >= (3, 11) and stable and sys.argv[1] in ("", version):
    print(sys.version_info.minor, sys.executable)
'
pyenv_root=${PYENV_ROOT:-$HOME/.pyenv}
found=$(
  for python in python3.15 python3.14 python3.13 python3.12 python3.11 python3 python "$pyenv_root"/versions/3.*/bin/python; do
    "$python" -c "$probe" "${1:-}" 2>/dev/null
  done | sort -s -k1,1nr | head -n 1 | cut -d ' ' -f 2-
)
if [ -z "$found" ]; then
  echo "No Python ${1:-3.11 or newer} with the venv module was found. Install one, or run make PYTHON=/path/to/python." >&2
  exit 1
fi
echo "$found"
