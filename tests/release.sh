#!/usr/bin/env bash
# Runs all that a release must pass beside tests/run.sh. It needs a quiet machine.
# Arguments go to nox: -l lists the sessions, and -s NAME picks some.
set -euo pipefail
cd "$(dirname "$0")/.."
tests/run.sh --version
unset PYTHONDONTWRITEBYTECODE

# Each Python comes from pyenv or the PATH, or else from conda-forge.
for directory in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1*/bin; do
  PATH=$directory:$PATH
done
for version in ${PYTHONS:-3.10 3.11 3.12 3.13 3.14 3.14t 3.15}; do
  "python$version" -V >/dev/null 2>&1 && continue
  prefix=$PWD/.venv/pythons/$version
  packages=("python=${version%t}")
  [[ $version != *t ]] || packages+=(python-freethreading)
  [ -d "$prefix" ] || micromamba create -q -y -p "$prefix" -c conda-forge "${packages[@]}"
  mkdir -p .venv/pythons/bin
  ln -sf "$prefix/bin/python" ".venv/pythons/bin/python$version"
  PATH=$PWD/.venv/pythons/bin:$PATH
done

exec .venv/bin/nox -f tests/noxfile.py "$@"
