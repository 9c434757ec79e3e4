#!/usr/bin/env bash
# On one GPU or NPU: the self-test, the single-device parity tests, and the benchmarks at the size of a 1B model.
# Downloads nothing, so install the project with its test extra first. Goes on after a failure, and reports them all.
#   scripts/check_accelerator.sh [cuda|npu]
set -uo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] && [ -z "${VIRTUAL_ENV:-}" ] && PATH=$PWD/.venv/bin:$PATH
export HF_HUB_OFFLINE=1

device=${1:-$(python -c 'from mindspeed_llm import device; print(device.current().name)' 2>/dev/null)}
if [ "$device" != cuda ] && [ "$device" != npu ]; then
    echo "error: there is no GPU or NPU to check. \`mindspeed-llm doctor\` says what it finds." >&2
    exit 2
fi

failed=()
check() {
    printf '\n== %s\n' "$1"
    timeout "$2" "${@:3}" || failed+=("$1")
}
check self-test 100 python -m mindspeed_llm doctor --device "$device" --self-test
check parity 230 env TEST_ACCELERATOR="$device" python -m pytest -q --numprocesses 4 tests/test_accelerator.py \
    -k "one_rank and (not long or other_features or checkpoint_moves)"
check benchmarks 260 python scripts/benchmark.py --device "$device" --large --rounds 1 --repeats 5 --eager-peers head step qlora

if [ ${#failed[@]} -gt 0 ]; then
    echo "error: failed or ran out of time: ${failed[*]}" >&2
    exit 1
fi
echo "All passed."
