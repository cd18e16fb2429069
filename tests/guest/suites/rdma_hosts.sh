#!/usr/bin/env bash
# Our hosts use Linux's target over TCP and RDMA, and our own over two Soft-RoCE links.
# tests: guest_hosts lib
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"

add_rdma_link 0
add_rdma_link 1
modprobe -a loop nvmet-tcp nvmet-rdma
mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
subsystem=/sys/kernel/config/nvmet/subsystems/nqn.2026-01.org.example:linux
truncate -s 16M disk
mkdir "$subsystem" "$subsystem/namespaces/1"
echo 1 >"$subsystem/attr_allow_any_host"
losetup --find --show disk >"$subsystem/namespaces/1/device_path"
echo 1 >"$subsystem/namespaces/1/enable"
number=0
for transport in tcp rdma; do
    port=/sys/kernel/config/nvmet/ports/$((++number))
    mkdir "$port"
    echo "$transport" >"$port/addr_trtype"
    echo ipv4 >"$port/addr_adrfam"
    echo 10.77.0.1 >"$port/addr_traddr"
    echo 4430 >"$port/addr_trsvcid"
    ln -s "$subsystem" "$port/subsystems/"
done

timeout 300 "$TESTS/sluicefs_fabric" --ignored rdma | tee wire.log
grep -q "ok. [1-9]" wire.log

# One at a time: they count the process's allocations, and take a link away.
timeout 600 "$TESTS/guest_hosts" --test-threads 1
if dmesg | grep -E 'WARNING|BUG'; then fail "the kernel complained"; fi
