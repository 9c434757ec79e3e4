#!/usr/bin/env bash
# Runs the tests at the oldest torch that pyproject.toml allows, in .venv-oldest. Arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv_name=.venv-oldest
pinned=("torch==$(sed -n 's/.*"torch>=\([0-9.]*\),.*/\1/p' "$root/pyproject.toml").0")
pinned+=("numpy<2.4")  # The interpreter in that torch's Triton, which a test uses, fails on later ones.
source "$root/scripts/environment.sh"
cd "$root"
pytest -q --numprocesses 2 --dist loadfile "$@"
