#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests. With arguments, runs only pytest, and passes them on.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"

if [ $# -eq 0 ]; then
    ruff check .
    ruff format --check .
    mypy
    lint-imports
    set -- --numprocesses 2 --dist loadfile -m "not long"
fi
pytest -q "$@"
