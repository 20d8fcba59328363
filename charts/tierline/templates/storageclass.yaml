{{- with .Values.storageClass }}
{{- if .create }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "tierline.selector" "class" | nindent 4 }}
    {{- include "tierline.labels" $ | nindent 4 }}
  {{- if .default }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: csi.tierline.dev
allowVolumeExpansion: true
reclaimPolicy: {{ .reclaimPolicy }}
volumeBindingMode: {{ .volumeBindingMode }}
{{- with .parameters }}
parameters:
  {{- range $name, $value := . }}
  {{ $name }}: {{ quote $value }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
