apiVersion: apps/v1
kind: Deployment
metadata: { name: csi-controller, namespace: sluicefs }
spec:
  replicas: 1
  selector:
    matchLabels: { app: sluicefs-csi-controller }
  template:
    metadata:
      labels: { app: sluicefs-csi-controller }
    spec:
      serviceAccountName: csi-controller
      priorityClassName: system-cluster-critical
      nodeSelector: { kubernetes.io/os: linux }
      # One user for all three, since the socket is only its owner's.
      securityContext: { runAsNonRoot: true, runAsUser: 65534, runAsGroup: 65534, fsGroup: 65534 }
      containers:
        - name: driver
          image: sluicefs
          args: [csi, --endpoint=/csi/csi.sock, --config=/etc/sluicefs/client.toml]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - &socket { name: socket, mountPath: /csi }
            - { name: config, mountPath: /etc/sluicefs, readOnly: true }
        - name: provisioner
          image: csi-provisioner
          args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=60s]
          securityContext: *confined
          volumeMounts: [*socket]
        - name: resizer
          image: csi-resizer
          args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=60s, --handle-volume-inuse-error=false]
          securityContext: *confined
          volumeMounts: [*socket]
      volumes:
        - { name: socket, emptyDir: {} }
        - { name: config, secret: { secretName: sluicefs-config, defaultMode: 0440 } }
