{{- if contains "-gke" .Capabilities.KubeVersion.Version }}
# GKE admits critical pods only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: tierline-critical-pods
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tierline.labels" . | nindent 4 }}
spec:
  hard:
    pods: 100k
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
{{- end }}
