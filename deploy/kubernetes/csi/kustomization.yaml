# kubectl apply -k THIS-FOLDER; see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [driver.yaml, rbac.yaml, controller.yaml, node.yaml]
images:
  # No image is published. Build the Dockerfile, and name yours here.
  - { name: sluicefs, newName: example.com/sluicefs, newTag: 0.1.0 }
  - { name: csi-provisioner, newName: registry.k8s.io/sig-storage/csi-provisioner, newTag: v5.3.0 }
  - { name: csi-resizer, newName: registry.k8s.io/sig-storage/csi-resizer, newTag: v1.14.0 }
  - { name: csi-registrar, newName: registry.k8s.io/sig-storage/csi-node-driver-registrar, newTag: v2.14.0 }
