#!/usr/bin/env bash
# Runs the tests of the C code under AddressSanitizer, on a copy. Run tests/run.sh once before.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
cd "$copy"
CFLAGS="-fsanitize=address -fno-omit-frame-pointer -O1 -g" LDFLAGS=-fsanitize=address \
  "$python" -c "import setuptools; setuptools.setup()" -q build_ext --inplace
[ "$(find syncprof -name '*.so' | wc -l)" = 4 ]

# Python frees little at exit, and some tests crash on purpose. torch needs the C++ runtime loaded as early.
export ASAN_OPTIONS="detect_leaks=0:handle_segv=0:verify_asan_link_order=0:log_path=$copy/asan" PYTHONMALLOC=malloc PYTHONPATH=$copy
runtime="$(cc -print-file-name=libasan.so) $(cc -print-file-name=libstdc++.so)"
status=0
LD_PRELOAD=$runtime "$python" -m pytest -q -n 2 tests/integration/test_{lines,generated_programs}.py \
  tests/integration/test_harm.py::test_endings tests/gpu/test_accuracy.py::test_known_work "$@" || status=1
cat asan.* 2>/dev/null && status=1
exit $status
