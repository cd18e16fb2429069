#!/usr/bin/env bash
# Runs a command beside a SeaweedFS S3 server, in a network namespace that holds nothing else.
# Usage: s3.sh DIR COMMAND...    Needs root, curl, and `weed` on the PATH.
set -euo pipefail

if [[ $$ != 1 ]]; then
    exec unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
fi
data=$(mktemp -dp "$1")
shift
# The caller's are for some other server, and rclone 1.60 will not start with AWS_CA_BUNDLE set.
unset "${!AWS_@}"
ip link set lo up
cat >"$data/s3.json" <<'END'
{"identities": [{"name": "bench", "actions": ["Admin", "Read", "Write"],
                 "credentials": [{"accessKey": "bench", "secretKey": "bench"}]}]}
END
# It puts sockets of fixed names in /tmp.
(cd "$data" && exec unshare --mount sh -c 'mount --bind . /tmp && cd /tmp && exec weed "$@"' sh \
    server -dir=. -ip=127.0.0.1 -s3 -s3.config=s3.json -s3.port.iceberg=0 \
    -volume.max=400 -master.volumeSizeLimitMB=1024 -master.electionTimeout=1s \
    -filer.localSocket=filer.sock -s3.localSocket=s3.sock >log 2>&1) &
disown
export BENCH_S3_PID=$! BENCH_BUCKET=bench AWS_ENDPOINT_URL=http://127.0.0.1:8333
export AWS_ACCESS_KEY_ID=bench AWS_SECRET_ACCESS_KEY=bench
trap 'kill -KILL "$BENCH_S3_PID"; rm -r "$data"' EXIT
curl -fsS --noproxy '*' --retry 30 --retry-delay 1 --retry-all-errors -X PUT --user bench:bench \
    --aws-sigv4 aws:amz:us-east-1:s3 -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
    "$AWS_ENDPOINT_URL/bench" >/dev/null 2>&1
"$@"
