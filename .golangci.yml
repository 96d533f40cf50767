version: "2"
run:
  build-tags: [packages]
linters:
  default: standard
  enable:
    - bodyclose
    - errorlint
    - exhaustive
    - gocritic
    - gosec
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    gosec:
      excludes:
        - G115 # Wire formats and hashes convert between integer widths on purpose.
        - G404 # Jitter and seeded tests need no secure randomness.
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Starting programs and writing scratch files is their job.
      - path: (^integration/|^internal/testkit/|_test\.go$)
        linters: [gosec]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/relay/relay]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
