#!/usr/bin/env bash
# Linux's NVMe/RDMA host uses a volume of a standalone target.
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"
transport=rdma address=10.77.0.1
# shellcheck source=tests/guest/volume_checks.sh
source "$here/../volume_checks.sh"

serve() { start target.log sluicefs target --listen "$address:4420" --device device "$@"; }

add_rdma_link 0
modprobe nvme-rdma
check_all
# shellcheck disable=SC2119 # RDMA has no digests to ask for
check_secrets

step "with the libraries hidden, auto serves TCP and rdma says what is missing"
kill "$started"
wait "$started"
for library in /usr/lib/*/lib{ibverbs,rdmacm}.so.1; do mount --bind /dev/null "$library"; done
serve
grep -qx "ready: serving NVMe/TCP on $address:4420" target.log
grep -q 'serving only TCP.*libibverbs' target.log
if timeout 60 sluicefs target --listen "$address:4421" --memory 16M --transport rdma 2>refusal.log; then
    fail "it served RDMA with no library"
fi
grep -q 'install rdma-core' refusal.log
