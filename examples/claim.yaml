# One volume that pods on any number of nodes can mount at once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: training-data
spec:
  storageClassName: tierline
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 2Gi # a quota, which can be raised later
