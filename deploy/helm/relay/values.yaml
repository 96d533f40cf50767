# docs/guides/kubernetes.md has an example, and the reason for each setting.

image:
  repository: "" # Required. Build deploy/Dockerfile and push it to your registry.
  tag: "" # Required. It may end in @sha256:DIGEST.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required. The text of relay.yaml, as a string: write `config: |`, or pass --set-file config=relay.yaml.
config: ""

# Secrets that already exist. The key KEY of the entry NAME becomes the file /run/secrets/NAME/KEY.
#   database:
#     secretName: relay-database
#     initSecretName: relay-database-owner # Optional. `relay init` gets this Secret in place of the other.
secrets: {}

# Environment variables of the daemon and of `relay init`, in the form that a container takes.
env: []

replicas: 2

# Two routes on the default limits.buffer need 256 MiB. Add twice the buffer for each further route. The rest is for parked and deferred aggregates.
resources:
  requests: {cpu: 250m, memory: 512Mi}
  limits: {cpu: "2", memory: 512Mi}

# A ServiceAccount that already exists, such as one with an AWS role. relay does not call the Kubernetes API.
serviceAccountName: ""

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

# The Job that runs `relay check` and `relay init` before each install and upgrade.
init:
  serviceAccountName: "" # Defaults to serviceAccountName.
  podAnnotations: {}
  activeDeadlineSeconds: 240 # Keep this below helm's --timeout, which is 5 minutes by default.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 128Mi}

# The next two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

# The rules cover every relay that Prometheus scrapes, so enable them in one release only.
prometheusRule:
  enabled: false
  labels: {}

# Limits who may connect to relay's HTTP port. Outgoing connections are not limited.
networkPolicy:
  enabled: false
  from: [] # NetworkPolicy peers. With none, no pod may connect.
