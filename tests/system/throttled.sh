#!/usr/bin/env bash
# Puts each node of a cluster in a network namespace of its own, throttles what node 2 sends, and
# prints `bench fabric`'s JSON. Run it in an empty folder, under `unshare --net --mount`.
set -euo pipefail

mount -t tmpfs none /run
ip link set lo up
"$SLUICEFS" dev --dir d --size 32M -- true >&2
ip link add hub type bridge
ip address add 10.77.0.100/24 dev hub
ip link set hub up

for node in 1 2 3; do
    control=$(sed -n "s/^$node = \"127.0.0.1:\(.*\)\"/\1/p" d/node1/node.toml)
    sed -i "s/127.0.0.1:$control\"/10.77.0.$node:$control\"/" d/node?/node.toml d/client.toml
done
pids=()
trap 'kill "${pids[@]}"; wait' EXIT
for node in 1 2 3; do
    sed -i "s/127.0.0.1/10.77.0.$node/" "d/node$node/node.toml"
    ip netns add "node$node"
    ip link add "port$node" type veth peer name wire netns "node$node"
    ip link set "port$node" master hub up
    ip -netns "node$node" address add "10.77.0.$node/24" dev wire
    ip -netns "node$node" link set wire up
    ip -netns "node$node" link set lo up
    ip netns exec "node$node" "$SLUICEFS" node --config "d/node$node/node.toml" 2>"d/node$node/log" &
    pids+=($!)
done
tc -netns node2 qdisc add dev wire root tbf rate 80mbit burst 128kb latency 20ms

until "$SLUICEFS" status | grep '^healthy' >&2; do ((SECONDS < 40)); done
"$SLUICEFS" bench fabric --json --block-size 128K --depth 4 --duration 300ms
