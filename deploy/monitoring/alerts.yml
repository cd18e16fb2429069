# Every node reports the whole cluster's state, so `without (instance)` makes one alert of them.
groups:
  - name: sluicefs-cluster
    rules:
      - alert: SluicefsDataUnreadable
        expr: max without (instance) (sluicefs_filesystem_unreadable_chunks) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Some data of {{ $labels.filesystem }} can't be read; bring a node or a drive back

      - alert: SluicefsDataDegraded
        expr: max without (instance) (sluicefs_filesystem_degraded_chunks) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Some data of {{ $labels.filesystem }} is short of its protection; see `sluicefs status`

      - alert: SluicefsNoQuorum
        expr: sluicefs_node_has_quorum == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Node {{ $labels.node }} reaches no quorum; check its network and the other nodes

      - alert: SluicefsFilesystemNoQuorum
        expr: max without (instance) (sluicefs_filesystem_has_quorum) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Filesystem {{ $labels.filesystem }} has no quorum; start its voters

      - alert: SluicefsNodeDown
        expr: max without (instance) (sluicefs_member_up + sluicefs_member_in_maintenance) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Node {{ $labels.member }} is down, and not in maintenance

      # Every other rule here is silent then.
      - alert: SluicefsNotScraped
        expr: max without (instance) (up{job="sluicefs-nodes"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No node gives metrics; the cluster is down, or the monitor's token has expired

      - alert: SluicefsNearlyFull
        expr: |
          sum without (instance, node, device, path) (sluicefs_device_used_bytes)
            / sum without (instance, node, device, path) (sluicefs_device_used_bytes + sluicefs_device_free_bytes)
            > 0.85
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The drives are {{ $value | humanizePercentage }} full; see `sluicefs usage`, or add drives

      - alert: SluicefsQuotaNearlyFull
        expr: |
          max without (instance) (sluicefs_filesystem_bytes / sluicefs_filesystem_quota_bytes) > 0.9
            or max without (instance) (sluicefs_filesystem_files / sluicefs_filesystem_quota_files) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Filesystem {{ $labels.filesystem }} is at {{ $value | humanizePercentage }} of a quota

      - alert: SluicefsMetadataDiskFull
        expr: sluicefs_node_metadata_full == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The metadata disk of node {{ $labels.node }} is down to its reserve; free some of it

      - alert: SluicefsDriveFailed
        expr: sluicefs_device_failed == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: Drive {{ $labels.path }} of node {{ $labels.node }} has failed; replace it

      # A drive that served no read has no mean.
      - record: device:sluicefs_read_seconds:mean5m
        expr: rate(sluicefs_device_read_seconds_total[5m]) / (rate(sluicefs_device_reads_total[5m]) > 0)

      - alert: SluicefsSlowDrive
        expr: |
          device:sluicefs_read_seconds:mean5m > 0.005
            > ignoring (instance, node, device, path) group_left ()
            3 * quantile without (instance, node, device, path) (0.5, device:sluicefs_read_seconds:mean5m)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Drive {{ $labels.path }} of node {{ $labels.node }} reads far slower than the others

  - name: sluicefs-clients
    rules:
      - alert: SluicefsDrainBehind
        expr: |
          sluicefs_mount_undrained_bytes > 0.8 * sluicefs_mount_undrained_limit_bytes
            or sluicefs_mount_undrained_bytes > 0 and rate(sluicefs_mount_drained_bytes_total[5m]) == 0
            or sluicefs_mount_drain_failing == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The drain of {{ $labels.path }} on {{ $labels.instance }} is behind; its writes are only on that host

      - alert: SluicefsLoaderWaiting
        expr: |
          rate(sluicefs_loader_wait_seconds_sum[5m])
            / (rate(sluicefs_loader_wait_seconds_sum[5m]) + rate(sluicefs_loader_step_seconds_sum[5m]))
            > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Loader {{ $labels.loader }} on {{ $labels.instance }} waits for data; run `sluicefs doctor`

      # Each rank reports all of its host's GPUs. The last line keeps a job's end from being a dip.
      - alert: SluicefsGpuUtilizationDip
        expr: |
          max without (instance) (avg_over_time(sluicefs_gpu_utilization_ratio[5m]))
            < 0.7 * (max without (instance) (avg_over_time(sluicefs_gpu_utilization_ratio[1h] offset 5m)) > 0.5)
            and max without (instance) (sluicefs_gpu_utilization_ratio)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: GPU {{ $labels.uuid }} is far less busy than in the last hour; run `sluicefs doctor`
