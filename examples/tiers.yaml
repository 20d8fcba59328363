# Two more tiers, beside the chart's `dram` and `nvme`. They are small, so as to fit any cluster.
apiVersion: tierline.dev/v1alpha1
kind: StorageTier
metadata:
  name: example-dram
spec:
  medium: DRAM
  capacity: 128Mi # on each node
---
apiVersion: tierline.dev/v1alpha1
kind: StorageTier
metadata:
  name: example-nvme
spec:
  medium: NVMe
  capacity: 1Gi
  # Where the nodes mount their fast disk. The data goes in a subfolder with the tier's name.
  path: /var/lib/tierline/tiers
  # The labels of the nodes that have that disk.
  nodeSelector:
    kubernetes.io/os: linux
