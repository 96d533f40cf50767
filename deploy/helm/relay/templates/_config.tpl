{{/* A ConfigMap's data. Put it before another key, because Helm trims the line ends at the end of a manifest. */}}
{{- define "relay.configData" -}}
{{- $config := required "Set config to the text of relay.yaml, or pass --set-file config=relay.yaml." .Values.config -}}
data: {{- dict "relay.yaml" $config | toYaml | nindent 2 }}
{{- end }}
