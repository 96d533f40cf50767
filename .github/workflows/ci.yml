name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: golang:1.26-bookworm # .ci/run installs Debian's packages.
      options: --init --shm-size=1g # The tests kill servers, whose children need reaping.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # The upgrade tests build an earlier release from the history.
      - uses: actions/setup-node@v5
        with:
          node-version: 20
      - name: Install micromamba, with which the tests fetch Postgres 18
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Trust the checkout, which belongs to the runner's user
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run code

  # buildah and the image's test create namespaces, which an unprivileged container forbids. This job runs on the runner itself.
  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # The version comes from the history.
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
          cache: false
      - name: Install micromamba, with which .ci/run fetches GoReleaser
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Let root trust the checkout, which belongs to the runner's user
        run: sudo git config --system --add safe.directory '*'
      - run: sudo env "PATH=$PATH" .ci/run packages
