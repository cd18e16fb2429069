# The image of a node, a mount and the CSI driver. It takes a binary that you have built, on a system
# whose glibc is no newer than the base's:
#
#   cargo build --release && podman build --tag sluicefs .
ARG BASE=debian:12-slim
FROM $BASE

# The roots are for S3. The rest is loaded only by a build with the `rdma` feature.
RUN apt-get -qq update \
    && apt-get -qq install --no-install-recommends ca-certificates ibverbs-providers librdmacm1 \
    && rm -r /var/lib/apt/lists/*
COPY target/release/sluicefs /usr/bin/sluicefs

EXPOSE 4420 7420 7443
ENTRYPOINT ["sluicefs"]
CMD ["node", "--config", "/etc/sluicefs/node.toml"]
