# The operator runs the meta server behind it, once it has chosen a node.
apiVersion: v1
kind: Service
metadata:
  name: tierline-meta
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tierline.selector" "meta" | nindent 4 }}
    {{- include "tierline.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "tierline.selector" "meta" | nindent 4 }}
  ports:
    - {name: meta, port: 7400, targetPort: meta}
