apiVersion: v1
kind: Namespace
metadata:
  name: sluicefs
  labels: { pod-security.kubernetes.io/enforce: privileged }
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.sluicefs.org
spec:
  attachRequired: false
  # Or a kubelet would walk a whole dataset, to change its group, whenever a pod starts.
  fsGroupPolicy: None
  volumeLifecycleModes: [Persistent]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: sluicefs
provisioner: csi.sluicefs.org
allowVolumeExpansion: true
reclaimPolicy: Delete
# parameters: { protection: "4+2" }
# mountOptions: [direct_reads=64MiB]
