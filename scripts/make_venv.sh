#!/usr/bin/env bash
# Usage: make_venv.sh VERSION FOLDER. Finds that Python in pyenv or on the path, or else gets it from conda-forge.
set -euo pipefail
for python in "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python "python$1"; do
    if "$python" --version &>/dev/null; then
        exec "$python" -m venv --clear "$2"
    fi
done
if command -v micromamba >/dev/null; then
    exec micromamba create --quiet --yes --prefix "./$2" --channel conda-forge "python=$1" pip
fi
echo "Python $1 was not found. Install it, or micromamba." >&2
exit 1
