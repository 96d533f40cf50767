pipelines:
  flights:
    source:
      type: postgres-poll
      url: ${DATABASE_URL}
    sinks:
      archive:
        type: files
        directory: ${ARCHIVE:-.}
        max_size: 1KiB
