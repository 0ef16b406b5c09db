#!/usr/bin/env bash
# ruff on all code, clang-format on the C, mypy on the source, and the layers. Run tests/run.sh once before.
cd "$(dirname "$0")/.." || exit
status=0
.venv/bin/ruff check -q . || status=1
.venv/bin/ruff format --check -q . || status=1
git ls-files -z 'syncprof/*.[ch]' | xargs -0 .venv/bin/clang-format --dry-run --Werror || status=1
.venv/bin/mypy || status=1
.venv/bin/lint-imports --no-cache >/dev/null || { .venv/bin/lint-imports --no-cache; status=1; }
exit $status
