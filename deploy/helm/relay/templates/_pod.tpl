{{/* The settings that the daemon's pods and the hook's pod share. */}}
{{- define "relay.pod" -}}
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* The settings that all containers share. */}}
{{- define "relay.container" -}}
{{- $repository := required "Set image.repository. relay has no published image: build one with make image, and push it to your registry." .Values.image.repository -}}
{{- $tag := required "Set image.tag to the tag of the image that you pushed." .Values.image.tag -}}
image: {{ printf "%s:%s" $repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- with .Values.env }}
env: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The daemon's config and Secrets. No mount has a subPath, because Kubernetes would never update the file. */}}
{{- define "relay.mounts" -}}
- {name: config, mountPath: /etc/relay, readOnly: true}
{{- range $name, $_ := .Values.secrets }}
- {name: secret-{{ $name }}, mountPath: /run/secrets/{{ $name }}, readOnly: true}
{{- end }}
{{- end }}

{{- define "relay.secretVolumes" -}}
{{- range $name, $secret := .Values.secrets }}
{{- range $otherName, $other := $.Values.secrets }}
{{- if eq $secret.secretName (default "" $other.initSecretName) }}
{{- fail (printf "secrets.%s.secretName would give the daemon the Secret %q, which secrets.%s.initSecretName reserves for relay init. Use two Secrets, or remove initSecretName." $name $secret.secretName $otherName) }}
{{- end }}
{{- end }}
- {name: secret-{{ $name }}, secret: {secretName: {{ quote $secret.secretName }}}}
{{- end }}
{{- end }}
