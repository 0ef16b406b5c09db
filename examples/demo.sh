#!/usr/bin/env bash
# Makes .venv, installs syncprof, and profiles an example: on the GPU, else the simulated device, else the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
example=${1:-examples/misleading_item.py}

echo "Installing syncprof and torch into .venv; the first time takes a few minutes."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install -qq -e .

torch_says() { .venv/bin/python -W ignore -c "import sys, torch; sys.exit(not ($1))"; }

launcher=()
if torch_says "torch.cuda.is_available()"; then
  echo "Running on the real GPU."
else
  if [ "$(uname -sm)" != "Linux x86_64" ]; then
    reason="needs Linux on x86-64"
  elif ! command -v g++ >/dev/null; then
    reason="needs g++"
  elif ! torch_says "str(torch.version.cuda).startswith('13.')"; then
    reason="needs the CUDA 13 build of torch"
  elif .venv/bin/pip install -qq 'nvidia-cuda-crt==13.0.*' &&
    .venv/bin/python tests/simgpu/simgpu .venv/bin/python -c "import torch; torch.ones(1, device='cuda').item()"; then
    launcher=(.venv/bin/python tests/simgpu/simgpu)
  else
    reason="did not start"
  fi
  if [ -z "${reason:-}" ]; then
    echo "No GPU found: running on the SIMULATED device. Its times are modelled, not measured on hardware."
  else
    echo "No GPU found, and the simulated device $reason: running on the CPU, where nothing is asynchronous."
  fi
fi
${launcher[@]+"${launcher[@]}"} .venv/bin/python -m syncprof run -o demo.syncprof.json -o demo.html "$example"
