#!/usr/bin/env bash
# Three nodes on bound drives and RDMA, mounted: write, kill a node, verify, and bring it back.
# drives: 3
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"
transport=rdma address=10.77.0.1

status_has() { sluicefs status --json 2>/dev/null | jq -e "$1" >/dev/null; }
run_node() {
    sluicefs node --config "cluster/node$1/node.toml" "${@:2}" >>"node$1.log" 2>&1 &
    pids[$1]=$!
}
mount_it() {
    sluicefs mount default mnt >>mount.log 2>&1 &
    started=$!
    wait_for "the mount" mountpoint -q mnt
}
# A fresh mount has no cache to answer from.
verify() {
    mount_it
    for name; do cmp "$name" "mnt/$name"; done
    kill "$started"
    wait "$started"
}
write() {
    mount_it
    for name; do dd if="$name" of="mnt/$name" bs=1M conv=fsync status=none; done
    kill "$started"
    wait "$started"
}

add_rdma_link 0
modprobe fuse
mapfile -t pci < <(sluicefs device list --json | jq -r '.[].pci_address')
sluicefs device bind "${pci[@]}"

step "three nodes over $transport"
# `dev` makes the credentials and the configs, and its own stores are thrown away.
sluicefs dev --dir cluster --size 16MiB --transport "$transport" --fabric "$address" -- true >dev.log 2>&1
export SLUICEFS_CONFIG=$work/cluster/client.toml
pids=()
for id in 1 2 3; do
    rm -r "cluster/node$id"/{metadata,device0}
    sed -i "s/^devices = .*/devices = [\"vfio:${pci[id - 1]}\"]/" "cluster/node$id/node.toml"
    run_node "$id" --bootstrap
done
all_up='[.nodes[] | select(.up) | .devices[] | select(.failed | not)] | length == 3'
wait_for "three nodes" status_has "$all_up"
sluicefs fs create default --protection 3x
sluicefs status
status_has '[.nodes[].devices[].drive | [.serial, .temperature_celsius, .media_errors, .resets]]
    == [["nvme0", 50, 0, 0], ["nvme1", 50, 0, 0], ["nvme2", 50, 0, 0]]' || fail "no health"
! sluicefs device unbind "${pci[0]}" || fail "a node's drive was unbound"

step "write"
head -c 12345678 /dev/urandom >large
head -c 5000 /dev/urandom >small
head -c 3000000 /dev/urandom >later
mkdir mnt
write large small

step "kill a node, verify, and write"
kill -9 "${pids[2]}"
wait_for "node 2 to be missed" status_has '.nodes[1].up | not'
verify large small
write later

step "restart it, and kill another"
run_node 2
wait_for "node 2 to be back" status_has "$all_up"
kill -9 "${pids[1]}"
wait_for "node 1 to be missed" status_has '.nodes[0].up | not'
verify large small later

step "a drive that crashes under its node is reset"
echo 1 >"/sys/bus/pci/devices/${pci[2]}/reset"
wait_for "the reset to be reported" status_has '.nodes[2].devices[0] | .drive.resets > 0'
verify later

[[ $(grep -o 'using [a-z]*://' mount.log | sort -u) == "using $transport://" ]] ||
    fail "data did not go over $transport alone"

step "stop"
kill "${pids[2]}" "${pids[3]}"
wait "${pids[2]}"
wait "${pids[3]}"
sluicefs device unbind "${pci[@]}"
! dmesg | grep -E 'DMAR: \[DMA|DRHD: handling fault' || fail "a drive reached unmapped memory"
