{{- $kubelet := clean .Values.kubeletDir -}}
{{- $agentState := "/var/lib/tierline/agent" -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.tierline.dev
  labels:
    {{- include "tierline.selector" "plugin" | nindent 4 }}
    {{- include "tierline.labels" . | nindent 4 }}
spec:
  attachRequired: false
  # The plugin is given the pod's group, so the kubelet never walks the tree.
  fsGroupPolicy: File
  podInfoOnMount: true
  # This list can never change, so it has Ephemeral although the plugin refuses inline volumes.
  volumeLifecycleModes: [Persistent, Ephemeral]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierline-csi
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tierline.selector" "plugin" | nindent 4 }}
    {{- include "tierline.labels" . | nindent 4 }}
spec:
  # The operator replaces each pod while its node's agent holds the mounts.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "tierline.selector" "plugin" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tierline.selector" "plugin" | nindent 8 }}
    spec:
      priorityClassName: system-node-critical
      # FUSE reports the ids of its callers as the process that mounted it sees them.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {{ include "tierline.nodeSelector" . }}
      tolerations:
        - operator: Exists
      {{- if .Values.image.pullSecrets }}
      imagePullSecrets: {{ include "tierline.pullSecrets" . }}
      {{- end }}
      containers:
        - name: plugin
          image: {{ include "tierline.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - tierline-csi
            - --node-name=$(NODE_NAME)
            - {{ print "--kubelet-dir=" $kubelet | quote }}
            - --agent-state={{ $agentState }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          readinessProbe:
            exec:
              command:
                - tierline-csi
                - probe
                - {{ print "--kubelet-dir=" $kubelet | quote }}
                - --agent-state={{ $agentState }}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 1
          resources: {{ include "tierline.resources" .Values.resources.plugin }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote $kubelet }}, mountPropagation: Bidirectional}
            # Without propagation, this pod would keep a deleted DRAM tier's memory in use.
            - {name: agent, mountPath: {{ $agentState }}, mountPropagation: HostToContainer}
      volumes:
        - name: kubelet
          hostPath: {path: {{ quote $kubelet }}, type: Directory}
        - name: agent
          hostPath: {path: {{ $agentState }}, type: DirectoryOrCreate}
