#!/usr/bin/env bash
# A mounted cluster of three nodes, on RDMA over two links, loses a node and then a link.
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"

add_rdma_link 0
add_rdma_link 1
modprobe fuse
start dev.log sluicefs dev --dir cluster --size 256M --transport rdma --fabric 10.77.0.1 --fabric 10.77.1.1

write() {
    head -c 5M /dev/urandom >"$1"
    dd if="$1" of="cluster/mnt/$1" bs=1M conv=fsync status=none
}
# A new client has nothing cached.
verify() {
    for file; do timeout 150 sluicefs cat --config cluster/client.toml "default:/$file" | cmp - "$file"; done
}

step "write"
write first
cmp first cluster/mnt/first
grep -q 'using rdma://10.77.0.1' cluster/mount1.log
grep -q 'using rdma://10.77.1.1' cluster/mount1.log

step "measure both links"
sluicefs bench fabric --config cluster/client.toml --node 1,2 --block-size 64K --depth 2 --duration 100ms >rows
for via in rdma rdma/2; do grep -qE "^node 2 +node 1 RAM +$via +read" rows; done

step "kill a node"
kill -KILL "$(<cluster/node2/pid)"
verify first
write second
verify second

step "lose a link"
ip address del 10.77.1.1/24 dev d1
write third
verify first third
if grep -F tcp:// cluster/mount1.log; then fail "data went over TCP"; fi
