# shellcheck shell=bash
# Linux's own host against a volume. The suite that sources this sets $transport and $address, and
# defines `serve`, which starts a target there on port 4420 with the flags that it is given.
# shellcheck disable=SC2154 # those, and $started

allowed=nqn.2026-01.org.example:allowed
where=(--transport "$transport" --traddr "$address" --trsvcid 4420)
as_allowed=(--hostnqn "$allowed" --hostid 11111111-1111-4111-8111-111111111111)
as_stranger=(--hostnqn nqn.2026-01.org.example:stranger --hostid 22222222-2222-4222-8222-222222222222)

nqn_of() { sed -n "s/^volume $1 is //p" target.log; }

find_disk() {
    disk=$(find /dev -maxdepth 1 -name 'nvme*n1' | head -n 1)
    [[ -n $disk ]]
}

# connect VOLUME FLAG...: the volume is then $disk.
connect() {
    nvme connect "${where[@]}" "${as_allowed[@]}" --nqn "$(nqn_of "$1")" --reconnect-delay 1 \
        --keep-alive-tmo 60 "${@:2}"
    wait_for "the disk" find_disk
}

disconnect() { nvme disconnect --nqn "$(nqn_of "$1")" >/dev/null; }

# The kernel has logged no warning or error about NVMe, a disk or XFS since the last call.
expect_quiet_kernel() {
    if dmesg --read-clear --level emerg,alert,crit,err,warn | grep -iE 'nvme|xfs|i/o error'; then
        fail "the kernel complained"
    fi
}

# expect_refused WHY FLAG...: the kernel's log must give that reason.
expect_refused() {
    ! nvme connect "${where[@]}" "${@:2}" 2>/dev/null || fail "it connected, though $1 was due"
    dmesg | grep -F "$1" >/dev/null
    dmesg --clear
}

# Writes and reads back small and large blocks, which travel in different ways.
verify_briefly() {
    head -c 2M /dev/urandom >sample
    dd if=sample of="$disk" bs=1M oflag=direct,dsync status=none
    dd if=sample of="$disk" bs=4k count=8 oflag=direct status=none
    dd if="$disk" bs=256k count=8 iflag=direct status=none | cmp - sample
}

check_discovery() {
    step "discovery shows a host only what it may use"
    nvme discover "${where[@]}" "${as_allowed[@]}" >discovered
    grep -qF "subnqn:  $(nqn_of disk)" discovered
    grep -qE "^trtype: +$transport" discovered
    nvme discover "${where[@]}" "${as_stranger[@]}" >discovered
    ! grep -F volume: discovered || fail "a stranger saw a volume"
    expect_quiet_kernel
    expect_refused "is not allowed" "${as_stranger[@]}" --nqn "$(nqn_of disk)"
}

check_blocks() {
    step "a new volume is zeros, and fio verifies it"
    [[ $(blockdev --getsize64 "$disk") == $((320 << 20)) ]]
    cmp --bytes 12M "$disk" /dev/zero
    fio --name verify --filename "$disk" --direct 1 --ioengine libaio --iodepth 16 --rw randwrite \
        --bsrange 4k-1m --size 16m --verify crc32c --verify_fatal 1 --output fio.log

    step "Write Zeroes and Deallocate"
    for flag in --zeroout --verbose; do
        verify_briefly
        blkdiscard --force "$flag" --offset 4096 --length 1M "$disk"
        dd if="$disk" of=found bs=2M count=1 iflag=direct status=none
        cmp --ignore-initial 4096 --bytes 1M found /dev/zero
        cmp --bytes 4096 found sample
        cmp --ignore-initial 1052672 found sample
    done
    [[ $(<"/sys/block/${disk#/dev/}/queue/write_zeroes_max_bytes") -gt 0 ]]
    [[ $(<"/sys/block/${disk#/dev/}/queue/discard_max_hw_bytes") == $((1 << 30)) ]]
}

check_admin() {
    step "what nvme-cli shows, Abort and a reset"
    local controller
    controller=$(find /dev -maxdepth 1 -name 'nvme[0-9]')
    nvme id-ctrl "$controller" | grep -E '^mn +: SluiceFS volume' >/dev/null
    nvme id-ns "$disk" | grep -E '^nsze +: 0x14000' >/dev/null
    nvme smart-log "$controller" | grep -E '^host_write_commands\s+: [1-9]' >/dev/null
    nvme effects-log "$controller" --csi 0 | grep -F 'Write Zeroes' >/dev/null
    nvme fw-log "$controller" | grep -F "$(sluicefs --version | cut -d' ' -f2)" >/dev/null
    nvme error-log "$controller" >/dev/null
    nvme get-feature "$controller" --feature-id 6 | grep -E 'value:(0x)?0*1$' >/dev/null
    nvme admin-passthru "$controller" --opcode 8 --cdw10 1 2>&1 | grep -F 'result: 0x00000001' >/dev/null
    expect_quiet_kernel
    nvme reset "$controller"
    # The kernel warns of any reset.
    dmesg --clear
    verify_briefly
    expect_quiet_kernel
}

check_restart() {
    step "XFS survives the target being killed"
    mkfs.xfs -qf -l size=64m "$disk"
    mkdir xfs
    mount "$disk" xfs
    head -c 3M /dev/urandom >before
    cp before xfs/before
    sync xfs/before xfs
    expect_quiet_kernel
    kill -KILL "$started"
    wait "$started" || :
    dd if=before of=xfs/during conv=fsync status=none &
    local writer=$!
    serve
    wait "$writer"
    umount xfs
    # The loss of the connection is logged, but nothing may have failed because of it.
    if dmesg --read-clear | grep -iE 'i/o error|xfs.*(error|corrupt|shut)'; then fail "I/O failed"; fi
    mount "$disk" xfs
    cmp before xfs/before
    cmp before xfs/during
    umount xfs
    xfs_repair -n "$disk" >repair.log 2>&1
    expect_quiet_kernel
}

# check_secrets FLAG...: the flags are for `nvme connect`.
check_secrets() {
    step "secrets"
    nvme gen-dhchap-key --hmac 1 --nqn "$allowed" >host.key
    nvme gen-dhchap-key --hmac 0 --key-length 64 --nqn "$allowed" >controller.key
    kill "$started"
    wait "$started"
    serve --volume guarded=8M --allow-host "$allowed" \
        --host-secret host.key --controller-secret controller.key
    local host controller guarded
    host=$(<host.key) controller=$(<controller.key)
    guarded=("${as_allowed[@]}" --nqn "$(nqn_of guarded)")
    expect_refused authentication "${guarded[@]}"
    expect_refused authentication "${guarded[@]}" --dhchap-secret "$controller"
    expect_refused authentication "${guarded[@]}" --dhchap-secret "$host" --dhchap-ctrl-secret "$host"
    connect guarded --dhchap-secret "$host" "$@"
    verify_briefly
    disconnect guarded
    connect guarded --dhchap-secret "$host" --dhchap-ctrl-secret "$controller" "$@"
    verify_briefly
    disconnect guarded
    expect_quiet_kernel
}

check_all() {
    dmesg --clear
    # The volume is made on blocks that held something.
    truncate --size 400M device
    dd if=/dev/urandom of=device bs=1M seek=24 count=8 conv=notrunc status=none
    serve --force --volume disk=320M --allow-host "$allowed"
    check_discovery
    connect disk
    check_blocks
    check_admin
    check_restart
    disconnect disk
}
