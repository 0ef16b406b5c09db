#!/usr/bin/env bash
# Installs all that the tests need into .venv, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v chromedriver >/dev/null || ! command -v chromium >/dev/null || ! command -v g++ >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y g++ chromium chromium-driver fonts-dejavu-core >/dev/null
fi
# Python compiles the few modules that the tests import, and keeps them. pip would compile them all.
unset PYTHONDONTWRITEBYTECODE
export PIP_COMPILE=0
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install -qq -r tests/requirements.txt -e '.[ipython,lightning,transformers,wandb,ray]'
.venv/bin/pip install -qq --no-deps HolisticTraceAnalysis
# Older CUPTI headers, to check the reader's offsets against.
for cupti in 12.1.105 12.8.90; do
  [ -d ".venv/cupti/${cupti%.*}" ] || .venv/bin/pip install -qq --no-deps --target ".venv/cupti/${cupti%.*}" \
    "nvidia-cuda-cupti-cu12==$cupti" "nvidia-cuda-runtime-cu12==$cupti"
done

# Each process has a simulated device of its own, but they would share a real one.
workers=$(command -v nvidia-smi >/dev/null && echo 0 || echo 2)
exec .venv/bin/python -m pytest -n "$workers" --dist worksteal "$@"
