# yaml-language-server: $schema=relay.schema.json
# Run `relay schema > relay.schema.json` here, and your editor will complete and check this file.
#
# This is relay's config. Check it with `relay check`, then run `relay init`, `relay doctor` and `relay run`.
# Any value may hold ${VARIABLE} or ${VARIABLE:-default}. See docs/reference/config.md for every key.

# Where to serve metrics, health and the status page, or off.
# listen: 127.0.0.1:9642

pipelines:
  # A pipeline is one source and its sinks. Each sink makes a route, named
  # pipeline/sink, which keeps its own checkpoint.
  @PIPELINE@:
    source:
      # Or postgres-wal, dynamodb-streams or dynamodb-kinesis.
      type: postgres-poll
      # Keep the password out of this file: use PGPASSWORD, ~/.pgpass or a variable.
      url: @URL@
      # The outbox, which `relay init` creates if it is missing.
      # table: outbox
      # Where a new route begins: earliest or latest.
      # start: earliest
      # Delete rows this old once every sink has them. By default they are kept.
      # retention: 7d

    sinks:
@SINKS@
        # Calls open at once, and memory for events that wait.
        # limits: {in_flight: 16, buffer: 32MiB}
        # What becomes of an event that the sink refuses: park, halt or dead_letter.
        # on_reject: park

      # A slow or dead sink holds up no other. Here are two more to start from.
      # example-topic:
      #   type: kafka
      #   brokers: [localhost:9092]
      #   topic: "{aggregate_type}.events"
      # example-queue:
      #   type: sqs
      #   queue_url: https://sqs.eu-west-1.amazonaws.com/123456789012/payments.fifo
