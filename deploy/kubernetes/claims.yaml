# A new filesystem, for any number of writers.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: checkpoints }
spec:
  storageClassName: sluicefs
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 100Gi } }
---
# A filesystem that exists, for readers. Its handle is its name, and this size limits nothing.
apiVersion: v1
kind: PersistentVolume
metadata: { name: datasets }
spec:
  accessModes: [ReadOnlyMany]
  capacity: { storage: 1Ti }
  persistentVolumeReclaimPolicy: Retain
  csi: { driver: csi.sluicefs.org, volumeHandle: datasets, readOnly: true }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: datasets }
spec:
  storageClassName: ""
  volumeName: datasets
  accessModes: [ReadOnlyMany]
  resources: { requests: { storage: 1Ti } }
