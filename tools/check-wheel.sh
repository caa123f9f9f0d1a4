#!/bin/sh
# check-wheel.sh PYTHON: installs shardax outside the checkout, from a wheel and then from a git URL,
# and runs the README's example and `shardax generate` with each.
set -eu
checkout=$PWD scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"$1" -m venv venv
pip() { venv/bin/python -m pip --disable-pip-version-check -q "$@"; }

use() {
  venv/bin/python - "$checkout/README.md" <<'PYTHON'
import re, sys
from importlib import metadata, resources
from pathlib import Path

assert resources.files("shardax").joinpath("py.typed").is_file()
assert resources.files("shardax").joinpath("kernels/table.json").is_file()
assert resources.files("shardax").joinpath("display/explorer.js").is_file()
assert "cuda" in metadata.metadata("shardax").get_all("Provides-Extra")
exec(re.search(r"```python hub\n(.*?)```", Path(sys.argv[1]).read_text("utf-8"), re.DOTALL)[1], {})
PYTHON
  rm -r smol
  venv/bin/shardax generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --max-new-tokens 4 | grep Paris
}

pip wheel --no-deps -w dist "$checkout"
pip install --no-compile dist/shardax-*.whl
use
pip uninstall -y shardax
# A repository of its own, so that this checks the files as they are now, in a source archive too.
git init -q repository
(cd "$checkout" && cp -R .gitignore README.md pyproject.toml shardax "$scratch/repository")
git -C repository add .
git -C repository -c user.name=shardax -c user.email= -c commit.gpgsign=false commit -qm "Check"
pip install "git+file://$scratch/repository"
use
