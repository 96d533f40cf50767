apiVersion: v1
kind: Service
metadata:
  name: {{ include "relay.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "relay.daemonLabels" . | nindent 4 }}
spec:
  clusterIP: None # Each instance has its own metrics.
  publishNotReadyAddresses: true # A pod with a halted route is unready, and its metrics are needed most then.
  selector: {{- include "relay.daemonLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 9642, targetPort: http}
