#!/usr/bin/env bash
# Runs the tests that need no torch on another Python, on a copy, in an environment of its own.
# Usage: [LOWEST=1] tests/light.sh PYTHON [pytest arguments]. LOWEST takes the oldest dependencies that the package allows.
set -euo pipefail
python=$(command -v "$1")
shift
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE
export PIP_COMPILE=0
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
cd "$copy"
"$python" -m venv venv
lowest=()
[ -z "${LOWEST:-}" ] || mapfile -t lowest < <(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml | grep -v '^torch=')
venv/bin/pip install -qq -r tests/requirements-light.txt "${lowest[@]}"
venv/bin/pip install -qq --no-deps --no-build-isolation -e .
[ $# -gt 0 ] || set -- tests/unit tests/integration/test_{lines,run,harm,generated_programs,children,attach,pythons,pytest_plugin,blocks,safety}.py
echo "$(venv/bin/python -VV) ${lowest[*]}"
venv/bin/python -m pytest -q "$@"
