apiVersion: v1
kind: ConfigMap
{{ include "relay.configData" . }}
metadata:
  name: {{ include "relay.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "relay.daemonLabels" . | nindent 4 }}
