#!/usr/bin/env bash
# Targets write straight into the memory of the GPU's test double, over two RDMA links.
# build: tests/library/gpu/build
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/guest/common.sh
source "$here/../common.sh"

add_rdma_link 0
add_rdma_link 1
modprobe fuse
GPU_PATH=direct TMPDIR=$work "$here/../../library/gpu/run" --double --fabric 10.77.0.1 --fabric 10.77.1.1
