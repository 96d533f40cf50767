{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "relay.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "relay.daemonLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "relay.daemonLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with an empty "from" would allow everyone, so the rule is left out then. */}}
  {{- with .Values.networkPolicy.from }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {port: http, protocol: TCP}
  {{- end }}
{{- end }}
