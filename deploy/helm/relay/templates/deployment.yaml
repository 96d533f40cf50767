# The pods carry no checksum of the config. relay reloads the file by itself, and restarts only the routes that changed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "relay.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "relay.daemonLabels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  selector:
    matchLabels: {{- include "relay.daemonLabels" . | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "relay.daemonLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      terminationGracePeriodSeconds: 35 # A clean stop can take 30 s.
      {{- include "relay.pod" . | nindent 6 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "relay.daemonLabels" . | nindent 14 }}
      containers:
        - name: relay
          args: [run, --config, /etc/relay/relay.yaml, --listen, ":9642"]
          {{- include "relay.container" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 9642}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            {{- include "relay.mounts" . | nindent 12 }}
            - {name: tmp, mountPath: /tmp} # `relay verify` sorts here.
      volumes:
        - {name: config, configMap: {name: {{ include "relay.name" . }}}}
        - {name: tmp, emptyDir: {}}
        {{- include "relay.secretVolumes" . | indent 8 }}
