# promtool test rules alerts-test.yml
# A value is a minute. Each rule has series that must fire it, beside some that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: data that stays degraded is told once, and a quick repair never
    interval: 1m
    input_series:
      - { series: 'sluicefs_filesystem_degraded_chunks{instance="1",filesystem="hurt"}', values: 7x10 }
      - { series: 'sluicefs_filesystem_degraded_chunks{instance="2",filesystem="hurt"}', values: 7x10 }
      - { series: 'sluicefs_filesystem_degraded_chunks{instance="1",filesystem="mended"}', values: 7x2 0x8 }
      - { series: 'sluicefs_filesystem_unreadable_chunks{instance="1",filesystem="hurt"}', values: 1x10 }
      - { series: 'sluicefs_filesystem_unreadable_chunks{instance="1",filesystem="mended"}', values: 0x10 }
    alert_rule_test:
      - { alertname: SluicefsDataDegraded, eval_time: 2m }
      - alertname: SluicefsDataDegraded
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, filesystem: hurt }
            exp_annotations: { summary: Some data of hurt is short of its protection; see `sluicefs status` }
      - { alertname: SluicefsDataUnreadable, eval_time: 0m }
      - alertname: SluicefsDataUnreadable
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, filesystem: hurt }
            exp_annotations: { summary: Some data of hurt can't be read; bring a node or a drive back }

  - name: an election is no loss of quorum, nor is one node's word on a filesystem
    interval: 1m
    input_series:
      - { series: 'sluicefs_node_has_quorum{node="1"}', values: 1 0 1 0 0 0 }
      - { series: 'sluicefs_node_has_quorum{node="2"}', values: 1 0 1 1 1 1 }
      - { series: 'sluicefs_filesystem_has_quorum{instance="1",filesystem="down"}', values: 1 0 1 0 0 0 }
      - { series: 'sluicefs_filesystem_has_quorum{instance="1",filesystem="far"}', values: 0x5 }
      - { series: 'sluicefs_filesystem_has_quorum{instance="2",filesystem="far"}', values: 1x5 }
    alert_rule_test:
      - { alertname: SluicefsNoQuorum, eval_time: 1m }
      - alertname: SluicefsNoQuorum
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, node: "1" }
            exp_annotations: { summary: Node 1 reaches no quorum; check its network and the other nodes }
      - { alertname: SluicefsFilesystemNoQuorum, eval_time: 1m }
      - alertname: SluicefsFilesystemNoQuorum
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, filesystem: down }
            exp_annotations: { summary: Filesystem down has no quorum; start its voters }

  - name: a node may be down while it is in maintenance
    interval: 1m
    input_series:
      - { series: 'sluicefs_member_up{instance="1",member="1"}', values: 1x10 }
      - { series: 'sluicefs_member_in_maintenance{instance="1",member="1"}', values: 0x10 }
      - { series: 'sluicefs_member_up{instance="1",member="2"}', values: 0x10 }
      - { series: 'sluicefs_member_in_maintenance{instance="1",member="2"}', values: 1x5 0x5 }
    alert_rule_test:
      - { alertname: SluicefsNodeDown, eval_time: 5m }
      - alertname: SluicefsNodeDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, member: "2" }
            exp_annotations: { summary: "Node 2 is down, and not in maintenance" }

  - name: one node that gives metrics is enough
    interval: 1m
    input_series:
      - { series: 'up{job="sluicefs-nodes",instance="1"}', values: 0x10 }
      - { series: 'up{job="sluicefs-nodes",instance="2"}', values: 1x5 0x5 }
      - { series: 'up{job="sluicefs-loaders",instance="3"}', values: 0x10 }
    alert_rule_test:
      - { alertname: SluicefsNotScraped, eval_time: 5m }
      - alertname: SluicefsNotScraped
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, job: sluicefs-nodes }
            exp_annotations: { summary: "No node gives metrics; the cluster is down, or the monitor's token has expired" }

  - name: the drives fill together, and a quota is of bytes or of files
    interval: 1m
    input_series:
      - { series: 'sluicefs_device_used_bytes{instance="1",node="1",device="a",path="/a"}', values: 95x20 }
      - { series: 'sluicefs_device_free_bytes{instance="1",node="1",device="a",path="/a"}', values: 5x20 }
      - { series: 'sluicefs_device_used_bytes{instance="2",node="2",device="b",path="/b"}', values: 65x10 85x10 }
      - { series: 'sluicefs_device_free_bytes{instance="2",node="2",device="b",path="/b"}', values: 35x10 15x10 }
      - { series: 'sluicefs_filesystem_bytes{instance="1",filesystem="large"}', values: 89x10 95x10 }
      - { series: 'sluicefs_filesystem_quota_bytes{instance="1",filesystem="large"}', values: 100x20 }
      - { series: 'sluicefs_filesystem_files{instance="1",filesystem="many"}', values: 89x10 99x10 }
      - { series: 'sluicefs_filesystem_quota_files{instance="1",filesystem="many"}', values: 100x20 }
      - { series: 'sluicefs_filesystem_bytes{instance="1",filesystem="unlimited"}', values: 999x20 }
    alert_rule_test:
      - { alertname: SluicefsNearlyFull, eval_time: 10m }
      - alertname: SluicefsNearlyFull
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "The drives are 90% full; see `sluicefs usage`, or add drives" }
      - { alertname: SluicefsQuotaNearlyFull, eval_time: 10m }
      - alertname: SluicefsQuotaNearlyFull
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, filesystem: large }
            exp_annotations: { summary: Filesystem large is at 95% of a quota }
          - exp_labels: { severity: warning, filesystem: many }
            exp_annotations: { summary: Filesystem many is at 99% of a quota }

  - name: a drive fails, and a metadata disk fills
    interval: 1m
    input_series:
      - { series: 'sluicefs_device_failed{node="1",path="/a"}', values: 0x5 1x5 }
      - { series: 'sluicefs_node_metadata_full{node="1"}', values: 0x5 1x5 }
    alert_rule_test:
      - { alertname: SluicefsDriveFailed, eval_time: 5m }
      - alertname: SluicefsDriveFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, node: "1", path: /a }
            exp_annotations: { summary: Drive /a of node 1 has failed; replace it }
      - { alertname: SluicefsMetadataDiskFull, eval_time: 5m }
      - alertname: SluicefsMetadataDiskFull
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, node: "1" }
            exp_annotations: { summary: The metadata disk of node 1 is down to its reserve; free some of it }

  - name: a drive is slow if it is slow itself, and slower than the others
    interval: 1m
    input_series:
      # 4 ms against 1, then all at 20, then 20 against 1. The last drive is idle.
      - { series: 'sluicefs_device_read_seconds_total{node="1",path="/a"}', values: 0+4x20 100+20x40 }
      - { series: 'sluicefs_device_read_seconds_total{node="2",path="/b"}', values: 0+1x20 40+20x19 421+1x20 }
      - { series: 'sluicefs_device_read_seconds_total{node="3",path="/c"}', values: 0+1x20 40+20x19 421+1x20 }
      - { series: 'sluicefs_device_read_seconds_total{node="4",path="/d"}', values: 0x60 }
      - { series: 'sluicefs_device_reads_total{node="1",path="/a"}', values: 0+1000x60 }
      - { series: 'sluicefs_device_reads_total{node="2",path="/b"}', values: 0+1000x60 }
      - { series: 'sluicefs_device_reads_total{node="3",path="/c"}', values: 0+1000x60 }
      - { series: 'sluicefs_device_reads_total{node="4",path="/d"}', values: 0x60 }
    alert_rule_test:
      - { alertname: SluicefsSlowDrive, eval_time: 20m }
      - { alertname: SluicefsSlowDrive, eval_time: 40m }
      - alertname: SluicefsSlowDrive
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning, node: "1", path: /a }
            exp_annotations: { summary: Drive /a of node 1 reads far slower than the others }

  - name: a drain is behind near its limit, when it stands still, and when it fails
    interval: 1m
    input_series:
      - { series: 'sluicefs_mount_undrained_bytes{instance="h",path="/full"}', values: 90x15 }
      - { series: 'sluicefs_mount_undrained_limit_bytes{instance="h",path="/full"}', values: 100x15 }
      - { series: 'sluicefs_mount_undrained_bytes{instance="h",path="/still"}', values: 10x15 }
      - { series: 'sluicefs_mount_drained_bytes_total{instance="h",path="/still"}', values: 50x15 }
      - { series: 'sluicefs_mount_drain_failing{instance="h",path="/failing"}', values: 1x15 }
      - { series: 'sluicefs_mount_undrained_bytes{instance="h",path="/busy"}', values: 70x15 }
      - { series: 'sluicefs_mount_undrained_limit_bytes{instance="h",path="/busy"}', values: 100x15 }
      - { series: 'sluicefs_mount_drained_bytes_total{instance="h",path="/busy"}', values: 0+50x15 }
      - { series: 'sluicefs_mount_drain_failing{instance="h",path="/busy"}', values: 0x15 }
      - { series: 'sluicefs_mount_undrained_bytes{instance="h",path="/idle"}', values: 0x15 }
      - { series: 'sluicefs_mount_drained_bytes_total{instance="h",path="/idle"}', values: 50x15 }
    alert_rule_test:
      - { alertname: SluicefsDrainBehind, eval_time: 9m }
      - alertname: SluicefsDrainBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: h, path: /full }
            exp_annotations: { summary: The drain of /full on h is behind; its writes are only on that host }
          - exp_labels: { severity: warning, instance: h, path: /still }
            exp_annotations: { summary: The drain of /still on h is behind; its writes are only on that host }
          - exp_labels: { severity: warning, instance: h, path: /failing }
            exp_annotations: { summary: The drain of /failing on h is behind; its writes are only on that host }

  - name: a loader may wait for a tenth of its time, but not for a third
    interval: 1m
    input_series:
      - { series: 'sluicefs_loader_wait_seconds_sum{instance="h",loader="starved"}', values: 0+20x15 }
      - { series: 'sluicefs_loader_step_seconds_sum{instance="h",loader="starved"}', values: 0+40x15 }
      - { series: 'sluicefs_loader_wait_seconds_sum{instance="h",loader="fed"}', values: 0+6x15 }
      - { series: 'sluicefs_loader_step_seconds_sum{instance="h",loader="fed"}', values: 0+54x15 }
      - { series: 'sluicefs_loader_wait_seconds_sum{instance="h",loader="idle"}', values: 9x15 }
      - { series: 'sluicefs_loader_step_seconds_sum{instance="h",loader="idle"}', values: 9x15 }
    alert_rule_test:
      - { alertname: SluicefsLoaderWaiting, eval_time: 9m }
      - alertname: SluicefsLoaderWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: h, loader: starved }
            exp_annotations: { summary: Loader starved on h waits for data; run `sluicefs doctor` }

  - name: a dip is of a GPU that was busy, in a job that still runs
    interval: 1m
    input_series:
      - { series: 'sluicefs_gpu_utilization_ratio{instance="rank0",uuid="dips"}', values: 0.9x60 0.3x15 }
      - { series: 'sluicefs_gpu_utilization_ratio{instance="rank1",uuid="dips"}', values: 0.9x60 0.3x15 }
      - { series: 'sluicefs_gpu_utilization_ratio{instance="rank0",uuid="steady"}', values: 0.9x60 0.8x15 }
      - { series: 'sluicefs_gpu_utilization_ratio{instance="rank0",uuid="light"}', values: 0.3x60 0x15 }
      - { series: 'sluicefs_gpu_utilization_ratio{instance="other",uuid="ends"}', values: 0.9x60 0.3x8 stale }
    alert_rule_test:
      - { alertname: SluicefsGpuUtilizationDip, eval_time: 62m }
      - alertname: SluicefsGpuUtilizationDip
        eval_time: 72m
        exp_alerts:
          - exp_labels: { severity: warning, uuid: dips }
            exp_annotations: { summary: GPU dips is far less busy than in the last hour; run `sluicefs doctor` }
