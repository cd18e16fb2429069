# For the provisioner and the resizer. The driver itself never calls Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata: { name: csi-controller, namespace: sluicefs }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: sluicefs-csi-controller }
rules:
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update] }
  - { apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch] }
  - { apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch] }
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch] }
  - { apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: sluicefs-csi-controller }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sluicefs-csi-controller }
subjects:
  - { kind: ServiceAccount, name: csi-controller, namespace: sluicefs }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: csi-elections, namespace: sluicefs }
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: csi-elections, namespace: sluicefs }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: csi-elections }
subjects:
  - { kind: ServiceAccount, name: csi-controller, namespace: sluicefs }
