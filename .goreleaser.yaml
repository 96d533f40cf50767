version: 2
project_name: relay
dist: bin/dist

before:
  hooks: [deploy/collect-licenses]

# deploy/stage-image builds with the same flags.
# No flag sets the version: Go stamps the tag or the commit, as it does for `go install`.
builds:
  - &build
    id: linux-amd64
    main: ./cmd/relay
    env: [CGO_ENABLED=0, GOWORK=off]
    targets: [linux_amd64]
    flags: [-trimpath, -buildvcs=true]
    ldflags: [-s -w]
  - <<: *build
    id: others
    targets: [linux_arm64, darwin_amd64, darwin_arm64]
    skip: "{{ .IsSnapshot }}"

archives:
  - files: [LICENSE, README.md, configs, docs, {src: bin/licenses, dst: licenses}]

nfpms:
  - formats: [deb]
    description: Carries outbox events from Postgres or DynamoDB to message brokers
    homepage: https://github.com/relay/relay
    maintainer: The relay authors
    license: Apache-2.0
    section: net
    recommends: [ca-certificates, procps]
    scripts:
      preremove: deploy/systemd/prerm
    contents:
      - {src: deploy/systemd/relay.service, dst: /usr/lib/systemd/system/relay.service, file_info: {mode: 0644}}
      - {src: deploy/relay.yaml, dst: /etc/relay/relay.yaml, type: config|noreplace, file_info: {mode: 0644}}
      - {src: deploy/systemd/relay.env, dst: /etc/relay/relay.env, type: config|noreplace, file_info: {mode: 0600}}
      - {src: LICENSE, dst: /usr/share/doc/relay/copyright, file_info: {mode: 0644}}
      - {src: bin/licenses, dst: /usr/share/doc/relay/licenses, type: tree}

release:
  github: {owner: relay, name: relay}
  draft: true
