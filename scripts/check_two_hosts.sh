#!/usr/bin/env bash
# Two hosts, as network namespaces with a private folder each, train, save and resume under torchrun. Their losses must
# be those of one host. Needs Linux, iproute2 and user namespaces, and touches no real network.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
[ -x .venv/bin/python ] && [ -z "${VIRTUAL_ENV:-}" ] && PATH=$root/.venv/bin:$PATH

if [ "${1:-}" != --inside ]; then
    exec unshare --map-root-user --net --mount bash "$root/scripts/check_two_hosts.sh" --inside
fi
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; rm -rf "$work"' EXIT
export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH=$root
mkdir "$work/here" "$work/0"
python - "$work/0" <<'PYTHON' 2>/dev/null
import sys
from pathlib import Path
from tests.support import tiny
tiny.save_llama(Path(sys.argv[1], "model"))
tiny.save_jsonl(Path(sys.argv[1], "corpus.jsonl"), tiny.texts(100))
PYTHON
cp -r "$work/0" "$work/1"
cp -r "$work/0" "$work/alone"

# Each host has a name, an address, and its own folder at the same path.
ip link set lo up
printf '127.0.0.1 localhost\n10.0.0.1 host0\n10.0.0.2 host1\n' >"$work/hosts"
mount --bind "$work/hosts" /etc/hosts
hosts=()
for number in 0 1; do
    unshare --net --mount --uts sh -c 'hostname "host$1" && mount --bind "$2/$1" "$2/here" && touch "$2/up$1" &&
        exec sleep infinity' sh "$number" "$work" &
    hosts+=($!)
    until [ -e "$work/up$number" ]; do sleep 0.1; done
done
on() { nsenter --target "${hosts[$1]}" --net --mount --uts env --chdir "$work/here" "${@:2}"; }
ip link add link0 netns "${hosts[0]}" type veth peer name link1 netns "${hosts[1]}"
for number in 0 1; do
    on $number sh -c "ip address add 10.0.0.$((number + 1))/24 dev link$number && ip link set link$number up && ip link set lo up"
done

job=("$root/pretrain_gpt.py" --device cpu --hf-model model --data-path corpus.jsonl --data-cache-path cache
    --seq-length 32 --global-batch-size 8 --train-iters 8 --lr 1e-3 --split 100,0,0 --metrics-file metrics.jsonl)
on_both() {
    local started=()
    for number in 0 1; do
        on $number timeout 300 torchrun --nnodes 2 --nproc-per-node 2 --node-rank $number --master-addr host0 \
            "${job[@]}" --save out --no-shared-storage --use-distributed-optimizer "$@" &
        started+=($!)
    done
    for each in "${started[@]}"; do wait "$each"; done
}
on_both --tensor-model-parallel-size 2 --exit-interval 4
on_both --pipeline-model-parallel-size 2 --async-save
diff -r "$work/0/out" "$work/1/out"
(cd "$work/alone" && python "${job[@]}" >/dev/null)

python - "$work/1/metrics.jsonl" "$work/alone/metrics.jsonl" <<'PYTHON'
import json, sys
two, one = ([json.loads(line)["loss"] for line in open(path)] for path in sys.argv[1:])
worst = max(abs(a - b) for a, b in zip(two, one, strict=True))
print(f"Over {len(one)} steps, two hosts differ from one by {worst:.1e} at most.")
sys.exit(worst > 1e-5)
PYTHON
