#!/usr/bin/env bash
# Binding drives, the userspace driver on them, and polled io_uring on the kernel's driver.
# drives: 4
# tests: drives
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"

has_disks() { [[ $(compgen -G '/dev/nvme?n1' | wc -l) == "$1" ]]; }
# field SERIAL FILTER: from `device list`.
field() { sluicefs device list --json | jq -r ".[] | select(.serial == \"$1\") | $2"; }
expect() { [[ $1 == "$2" ]] || fail "expected '$2' and got '$1'"; }
driver() { basename "$(readlink "/sys/bus/pci/devices/$1/driver")"; }
# refuses TEXT COMMAND...
refuses() {
    ! timeout 120 "${@:2}" >refusal.log 2>&1 || fail "${*:2} was not refused"
    grep -- "$1" refusal.log || fail "${*:2} did not say '$1'"
}

modprobe nvme poll_queues=1
wait_for "the kernel's disks" has_disks 4
sluicefs device list
sluicefs device list --json >listed.json
mapfile -t pci < <(jq -r 'sort_by(.serial)[].pci_address' listed.json)
mapfile -t disks < <(jq -r 'sort_by(.serial)[].paths[0]' listed.json)
# QEMU's drives are new, and at 323 kelvins.
summary='"\(.model), \(.size_bytes), \(.wear_percent), \(.temperature_celsius), \(.media_errors), \(.state)"'
described='QEMU NVMe Ctrl, 1073741824, 0, 50, 0, free'
expect "$(field nvme1 "$summary")" "$described"

step "polled io_uring"
disk=${disks[1]} part=${disks[1]}p1
addpart "$disk" 1 2048 655360
POLLED_DISKS="${disks[0]} $part" "$TESTS/drives" --test-threads 1 polled::

step "bind refuses a drive that is in use"
modprobe -a ext4 dm-mod loop
mkfs.ext4 -q -F "$part" 8M
mkdir mnt
mount "$part" mnt
refuses "p1 is mounted on $work/mnt" sluicefs device bind "${pci[0]}" "$disk"
expect "$(field nvme1 .state)" "in use"
echo kept >mnt/file
unshare --mount sh -c 'touch unshared; exec sleep 600' &
wait_for "another mount namespace" test -e unshared
umount mnt
refuses "the kernel holds it" sluicefs device bind "$disk"
kill $!
wait $! || :
mkswap -q "${disks[2]}" 1024
swapon "${disks[2]}"
refuses "is swap space" sluicefs device bind "${pci[2]}"
swapoff "${disks[2]}"
dmsetup --noudevsync create held --table "0 2048 linear $part 0"
refuses "is held by dm-0" sluicefs device bind "$disk"
dmsetup --noudevsync remove held
losetup /dev/loop0 "$part"
refuses "is held by loop0" sluicefs device bind "$disk"
losetup -d /dev/loop0
refuses "is open in process" sluicefs device bind "${pci[1]}" 9<"$disk"
refuses "is open in process" sluicefs device bind "$disk" 9<"${disk%n1}"
refuses "not a whole NVMe drive" sluicefs device bind "$part"
refuses "not an NVMe drive" sluicefs device bind 00:00.0
refuses "not bound to vfio-pci" sluicefs target --device "vfio:${pci[0]}"
for address in "${pci[@]}"; do expect "$(driver "$address")" nvme; done

step "a drive that another userspace driver has is refused"
modprobe uio_pci_generic
give_to() {
    echo "$1" >"/sys/bus/pci/devices/${pci[3]}/driver_override"
    echo "${pci[3]}" >"/sys/bus/pci/devices/${pci[3]}/driver/unbind"
    echo "${pci[3]}" >/sys/bus/pci/drivers_probe
}
give_to uio_pci_generic
for verb in bind unbind; do refuses "driven by uio_pci_generic" sluicefs device "$verb" "${pci[3]}"; done
give_to nvme
wait_for "the kernel's disks" has_disks 4

step "binding and unbinding change no block"
sluicefs device bind "$disk" "${pci[0]#0000:}" "vfio:${pci[2]}" "${pci[3]}"
sluicefs device bind "${pci[0]}"
expect "$(field nvme1 "$summary")" "$described"
refuses "holds swap space" sluicefs target --device "vfio:${pci[2]}"
sluicefs device unbind "${pci[1]}"
wait_for "the disk to come back" has_disks 1
disk=$(field nvme1 '.paths[0]')
mount -o ro,loop,offset=$((2048 * 512)) "$disk" mnt
expect "$(<mnt/file)" kept
umount mnt
wait_for "the loop device to go" sluicefs device bind "$disk"

step "a drive that a target has"
start target.log sluicefs target --device "vfio:${pci[2]}" --force --volume disk=8MiB
sluicefs device list
refuses "is in use by a process" sluicefs device unbind "${pci[0]}" "${pci[2]}"
refuses "open in another process" sluicefs target --listen 127.0.0.1:4421 --device "vfio:${pci[2]}"
expect "$(driver "${pci[0]}")" vfio-pci
kill "$started"
wait "$started"
! grep -E 'WARN|ERROR' target.log || fail "the target complained"

step "the driver"
DRIVES="${pci[*]:0:3}" SLOW_DRIVE=${pci[3]} "$TESTS/drives" --test-threads 1 vfio::
! dmesg | grep -E 'DMAR: \[DMA|DRHD: handling fault' || fail "a drive reached unmapped memory"
