listen: "off"
pipelines:
  file:
    source:
      type: jsonl
      path: ${EVENTS_FILE}
      url: ${DATABASE_URL}
    sinks:
      console:
        type: stdout
