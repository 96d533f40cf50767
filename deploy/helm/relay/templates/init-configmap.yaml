# The hook has its own copy of the config. The daemon's ConfigMap does not exist yet during an install, and still has
# the old config during an upgrade.
apiVersion: v1
kind: ConfigMap
{{ include "relay.configData" . }}
metadata:
  name: {{ include "relay.name" . }}-init
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "relay.initLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
