# Postgres, Kafka and relay, for trying relay out. See docs/deploying.md.
# Run `make image-files` in the repository's root first: the Dockerfile copies the files that it writes.
name: relay

x-relay: &relay
  build: {context: .., dockerfile: deploy/Dockerfile}
  environment:
    DATABASE_URL: postgres://app:app@postgres:5432/app
    KAFKA_BROKERS: kafka:9092
  volumes: ["./relay.yaml:/etc/relay/relay.yaml:ro"]
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  init:
    <<: *relay
    command: [init]
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_healthy}

  relay:
    <<: *relay
    command: [run, --listen, ":9642"]
    depends_on:
      init: {condition: service_completed_successfully}
    ports: ["127.0.0.1:9642:9642"]
    restart: unless-stopped
    stop_grace_period: 35s # A clean stop can take 30 s.

  postgres:
    image: postgres:18
    environment: {POSTGRES_USER: app, POSTGRES_PASSWORD: app}
    healthcheck:
      # Over TCP, since the server that sets the database up answers on the socket and then stops.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, app]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]
      interval: 10s
      retries: 12
