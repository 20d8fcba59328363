{{- range $name, $tier := .Values.tiers }}
{{- if $tier }}
---
apiVersion: tierline.dev/v1alpha1
kind: StorageTier
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "tierline.selector" "tier" | nindent 4 }}
    {{- include "tierline.labels" $ | nindent 4 }}
spec:
  {{- omit $tier "nodeSelector" | toYaml | nindent 2 }}
  {{- with $tier.nodeSelector }}
  nodeSelector:
    {{- range $label, $value := . }}
    {{ quote $label }}: {{ quote $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
