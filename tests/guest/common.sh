# shellcheck shell=bash
# What every suite starts with. The guest is thrown away afterwards, so suites clean nothing up.
set -Eeuo pipefail

work=$(mktemp -d -p /run)
cd "$work"

fail() { echo "FAILED: $*" >&2; exit 1; }
step() { echo "-- $* (at $SECONDS s)"; }

# wait_for WHAT COMMAND...
wait_for() {
    local deadline=$((SECONDS + 180))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "timed out waiting for $1"
        sleep 0.2
    done
}

# start LOG COMMAND...: runs a command until it prints `ready`. Its pid is then in $started.
start() {
    # Emptied here, or an earlier run's `ready` may be found before the command has opened its log.
    : >"$1"
    "${@:2}" >"$1" 2>&1 &
    started=$!
    wait_for "$2 to be ready" is_ready "$1"
}
is_ready() { grep -qs '^ready' "$1" || { kill -0 "$started" || fail "it ended; see $1"; false; }; }

# Soft-RoCE device rN on a dummy interface dN with the address 10.77.N.1.
add_rdma_link() {
    modprobe -a dummy rdma_rxe rdma_ucm
    ip link add "d$1" mtu 9000 type dummy
    ip address add "10.77.$1.1/24" dev "d$1"
    ip link set "d$1" up
    rdma link add "r$1" type rxe netdev "d$1"
}

show_logs() {
    (($? == 0)) || { find "$work" -xdev -name '*log' -type f -exec tail -v -n 20 {} +; dmesg | tail -n 30; } >&2
}
trap show_logs EXIT
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND" >&2' ERR
