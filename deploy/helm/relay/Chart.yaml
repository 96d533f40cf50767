apiVersion: v2
name: relay
description: Delivers events from a Postgres outbox, the Postgres WAL or DynamoDB to Kafka, SQS and other brokers.
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0" # The PodDisruptionBudget uses unhealthyPodEvictionPolicy.
