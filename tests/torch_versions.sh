#!/usr/bin/env bash
# Runs the main GPU tests on other releases of torch, each in an environment of its own. Run tests/run.sh once before.
# Usage: [PYTHON=python3.13] [ONLY=pytest-expression] tests/torch_versions.sh [VERSION...]
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE
export PIP_COMPILE=0
[ $# -gt 0 ] || set -- 2.4.1 2.8.0 2.14.1
status=0
for version in "$@"; do
  python=${PYTHON:-python3}
  venv=${ENVIRONMENTS:-$PWD/.venv/torch}/$version-$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
  # NVIDIA's libraries are most of the download, and the same for every Python.
  if [ -d "$(echo .venv/lib/*/site-packages/torch-"$version".dist-info)" ]; then
    ln -sf "$PWD"/.venv/lib/*/site-packages/nvidia* "$venv"/lib/python*/site-packages/
  fi
  "$venv/bin/pip" install -qq "torch==$version" -r tests/requirements-light.txt
  # The simulated device needs the compiler's headers of the same CUDA.
  cuda=$("$venv/bin/python" -c 'import torch; print(torch.version.cuda)')
  [[ $cuda = 12.* ]] && headers=nvidia-cuda-nvcc-cu12 || headers=nvidia-cuda-crt
  "$venv/bin/pip" install -qq "$headers==$cuda.*"
  "$venv/bin/pip" install -qq --no-deps --no-build-isolation -e .
  # This builds the simulated device once, and not in each worker.
  "$venv/bin/python" tests/simgpu/simgpu "$venv/bin/python" -c "import torch"
  [ -z "${INSTALL_ONLY:-}" ] || continue
  echo "torch $version on $("$venv/bin/python" -V)"
  "$venv/bin/python" -m pytest -q -n 2 tests/gpu/test_accuracy.py tests/gpu/test_syncs.py tests/gpu/test_harm_on_gpu.py \
    -k "${ONLY:-(default_mode or known_work or test_syncs or test_harm) and not (gpt2 or resnet or saving_is)}" || status=1
done
exit $status
