#!/usr/bin/env bash
# Puts each node of a cluster in a network namespace of its own, throttles what node 2 sends, and
# prints `bench fabric`'s JSON. Run it in an empty folder, under `unshare --net --mount`.
set -euo pipefail

bridge=$(dirname "$0")/../bridge
"$bridge" up
"$SLUICEFS" dev --dir d --size 32M -- true >&2
"$bridge" readdress d

pids=()
trap 'kill "${pids[@]}"; wait' EXIT
for node in 1 2 3; do
    "$bridge" plug "node$node" "10.77.0.$node"
    ip netns exec "node$node" "$SLUICEFS" node --config "d/node$node/node.toml" 2>"d/node$node/log" &
    pids+=($!)
done
tc -netns node2 qdisc add dev eth0 root tbf rate 80mbit burst 128kb latency 20ms

until "$SLUICEFS" status | grep '^healthy' >&2; do ((SECONDS < 40)); done
"$SLUICEFS" bench fabric --json --block-size 128K --depth 4 --duration 300ms
