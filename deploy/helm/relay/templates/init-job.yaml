apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "relay.name" . }}-init
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "relay.initLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 2
  activeDeadlineSeconds: {{ int .Values.init.activeDeadlineSeconds }}
  ttlSecondsAfterFinished: 86400 # The log of a successful run can have warnings, so the Job stays for a day.
  template:
    metadata:
      labels:
        {{- include "relay.initLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.init.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      {{- include "relay.pod" . | nindent 6 }}
      {{- with .Values.init.serviceAccountName | default .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with .Values.affinity.nodeAffinity }}
      affinity:
        nodeAffinity: {{- toYaml . | nindent 10 }}
      {{- end }}
      initContainers:
        # This container has the daemon's Secrets, so it finds a key that only the owner's Secret has.
        - name: check
          args: [check, --config, /etc/relay/relay.yaml]
          {{- include "relay.container" . | nindent 10 }}
          resources: {{- toYaml .Values.init.resources | nindent 12 }}
          volumeMounts: {{- include "relay.mounts" . | nindent 12 }}
      containers:
        - name: init
          args: [init, --config, /etc/relay/relay.yaml]
          {{- include "relay.container" . | nindent 10 }}
          resources: {{- toYaml .Values.init.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/relay, readOnly: true}
            {{- range $name, $secret := .Values.secrets }}
            - {name: {{ if $secret.initSecretName }}init{{ else }}secret{{ end }}-{{ $name }}, mountPath: /run/secrets/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "relay.name" . }}-init}}
        {{- include "relay.secretVolumes" . | indent 8 }}
        {{- range $name, $secret := .Values.secrets }}
        {{- with $secret.initSecretName }}
        - {name: init-{{ $name }}, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- end }}
