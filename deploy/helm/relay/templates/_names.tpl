{{/*
The name of the release's resources. It starts with "relay" because a Service's name must start with a letter, and the
alert rules look for "relay" in the job label. It has at most 58 characters, which leaves room for "-init".
*/}}
{{- define "relay.name" -}}
{{- $name := ternary .Release.Name (print "relay-" .Release.Name) (hasPrefix "relay" .Release.Name) -}}
{{- if or (gt (len $name) 58) (contains "." $name) -}}
{{- $name = printf "%s-%s" ($name | replace "." "-" | trunc 49) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "relay.releaseLabels" -}}
app.kubernetes.io/name: relay
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* The component keeps the hook's pod out of the Service and the PodDisruptionBudget. */}}
{{- define "relay.daemonLabels" -}}
{{ include "relay.releaseLabels" . }}
app.kubernetes.io/component: daemon
{{- end }}

{{- define "relay.initLabels" -}}
{{ include "relay.releaseLabels" . }}
app.kubernetes.io/component: init
{{- end }}
