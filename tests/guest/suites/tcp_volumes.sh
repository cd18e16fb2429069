#!/usr/bin/env bash
# Linux's NVMe/TCP host uses a volume of a standalone target.
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"
transport=tcp address=127.0.0.1
# shellcheck source=tests/guest/volume_checks.sh
source "$here/../volume_checks.sh"

serve() { start target.log sluicefs target --listen "$address:4420" --device device "$@"; }

modprobe nvme-tcp
check_all

step "digests"
for flags in --hdr-digest --data-digest "--hdr-digest --data-digest"; do
    # shellcheck disable=SC2086 # one flag or two
    connect disk $flags
    verify_briefly
    disconnect disk
done
expect_quiet_kernel

check_secrets --hdr-digest --data-digest
