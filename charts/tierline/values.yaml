image:
  repository: tierline
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# auto: RDMA between nodes where it works, else TCP. required: an agent without RDMA does not start.
# off: TCP alone. With the first two, agents use the host's network.
rdma: auto

# The labels of the nodes that may mount volumes or hold data; empty means every Linux node. Leave
# out nodes where an agent cannot start, since they hold up upgrades.
nodeSelector: {}

# The RuntimeClass, usually nvidia, for agents that have a GPU tier. Leave it empty if the nodes'
# default runtime is NVIDIA's.
gpuRuntimeClass: ""

# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

# The StorageTiers to create, by name. Each is a StorageTier's spec; null leaves one out.
tiers:
  dram:
    medium: DRAM
    capacity: 1Gi
  nvme:
    medium: NVMe
    capacity: 10Gi
    path: /var/lib/tierline/tiers

storageClass:
  create: true
  name: tierline
  # Whether claims that name no class get this one.
  default: false
  reclaimPolicy: Delete
  volumeBindingMode: Immediate
  # tiers, replicas, minReplicas, passthrough and gpuSharing.
  parameters: {}

# Where the meta server keeps its state. The first install decides for good.
meta:
  # The node that it runs on. If this and `claim` are empty, the operator picks one.
  node: ""
  # A claim of another storage class, to use in place of /var/lib/tierline/meta on that node.
  claim: ""

# For the operator, and for a meta server on a claim. Agents and plugins tolerate every taint.
tolerations: []

resources:
  operator:
    requests: {cpu: 10m, memory: 64Mi}
  meta:
    requests: {cpu: 100m, memory: 128Mi}
  plugin:
    requests: {cpu: 10m, memory: 64Mi}
  # An agent also requests its DRAM tiers plus 256Mi, and has no memory limit.
  agent:
    requests: {cpu: 100m}
