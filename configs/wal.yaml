# Two ways of reading the WAL: an outbox, and every change to some tables. See docs/reference/wal.md.
pipelines:
  flights:
    source:
      type: postgres-wal
      url: ${DATABASE_URL}
      retention: 7d
    sinks:
      events:
        type: kafka
        brokers: [localhost:9092]
        topic: "{aggregate_type}.events"
  mirror:
    source:
      type: postgres-wal
      url: ${DATABASE_URL}
      capture: changes
      tables: [flights, passengers]
      exclude_columns: [passengers.passport_number]
    sinks:
      rows:
        type: kafka
        brokers: [localhost:9092]
        topic: "cdc.{aggregate_type}"
