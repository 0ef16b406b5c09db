#!/usr/bin/env bash
# Measures syncprof on this machine's GPU, and leaves one archive to send to the project.
# It needs no network, and takes under 10 minutes. Without a GPU it uses the simulated one.
#
# Usage: tests/hardware.sh [ARCHIVE.tar.gz]
# PYTHON is one with torch, syncprof, line-profiler and pytest, and if possible transformers.
set -uo pipefail
archive=$(realpath -m "${1:-syncprof-hardware.tar.gz}")
tests=$(realpath "$(dirname "$0")")
python=${PYTHON:-$tests/../.venv/bin/python}
[ -x "$python" ] || python=$(command -v "${PYTHON:-python3}")
python=$(realpath -s "$python")
on_gpu=("$python")
command -v nvidia-smi >/dev/null || on_gpu=("$python" "$tests/simgpu/simgpu" "$python")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/syncprof-hardware"
cd "$scratch/syncprof-hardware"
export PYTHONPATH=$tests${PYTHONPATH:+:$PYTHONPATH}
status=0

# step NAME SECONDS COMMAND... The limits add up to less than 10 minutes.
step() {
  local name=$1 limit=$2 began=$SECONDS
  shift 2
  timeout -k 2 "$limit" "$@" >"$name.log" 2>&1
  local result=$?
  [ $result = 0 ] || status=1
  echo "$name: exit status $result after $((SECONDS - began)) s" | tee -a summary.txt
}

command -v nvidia-smi >/dev/null && nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv >gpus.csv
step doctor 70 "${on_gpu[@]}" -m syncprof doctor -o doctor.json
step recordings 110 "$python" "$tests/hardware/record.py"
step open-questions 50 "${on_gpu[@]}" "$tests/hardware/open_questions.py"
step overhead 100 "$python" "$tests/hardware/overhead.py"
step advice 150 env ROUNDS=1 "$python" "$tests/benchmarks/advice.py" tf32 autocast sync loader fused-optimizer
step tests 100 "$python" -m pytest -q -p no:cacheprovider "$tests/gpu/test_unchanged.py"

tar -czf "$archive" -C "$scratch" syncprof-hardware
echo "Saved $archive. It holds this machine's paths and host name, and none of your own programs."
exit $status
