apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "relay.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "relay.daemonLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # Otherwise an outage of a sink would block the drain of a node.
  selector:
    matchLabels: {{- include "relay.daemonLabels" . | nindent 6 }}
