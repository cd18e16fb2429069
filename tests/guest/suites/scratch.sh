#!/usr/bin/env bash
# Scratch quotas on an XFS that has project quotas.
# drives: 1
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"

modprobe -a nvme xfs
wait_for "the drive" test -b /dev/nvme0n1
mkfs.xfs -q /dev/nvme0n1
mkdir xfs
mount -o prjquota /dev/nvme0n1 xfs
export SLUICEFS_SCRATCH=$work/xfs/scratch

step "a write past one job's quota fails, and another job's does not"
small=$(sluicefs scratch create small --quota 4MiB)
large=$(sluicefs scratch create large --quota 16MiB)
mkdir "$small/deep"
if dd if=/dev/zero of="$small/deep/file" bs=1M count=8 2>dd.log; then fail "no quota held"; fi
grep -qE 'No space|quota' dd.log
dd if=/dev/zero of="$large/file" bs=1M count=8 conv=fsync status=none
sluicefs scratch list --json | jq -e 'all(.enforced and .used_bytes > 3e6 and .used_bytes <= .quota_bytes)'

step "a job that follows a released one starts afresh"
sluicefs scratch release small
next=$(sluicefs scratch create next)
dd if=/dev/zero of="$next/file" bs=1M count=8 status=none
sluicefs scratch sweep
