# Alert rules for relay. docs/runbook.md has an entry for each, under its name.
# A route's alerts are taken over all instances of a job, so a failover neither resets nor doubles them.
# relay_problem is the list that `relay status` and the status page show; docs/reference/problems.md has the alert of each kind.
# Where a rule adds another metric with "or", that is for instances of the first release, which have no relay_problem.
groups:
  - name: relay-routes
    rules:
      - alert: RelayRouteHalted
        expr: max by (job, route) (relay_problem{kind=~"halted|gap"} or relay_halted) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.route }} is halted and needs an operator."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relayroutehalted
      - alert: RelayRouteReconnecting
        expr: max by (job, route) (relay_problem{kind="reconnecting"} or relay_reconnecting) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.route }} cannot reach its source or its sink."
          command: "relay doctor"
          runbook: docs/runbook.md#relayroutereconnecting
      - alert: RelayRouteLeaderless
        expr: max by (job, route) (relay_leader + relay_halted + relay_reconnecting) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No instance that Prometheus scrapes leads {{ $labels.route }}."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relayrouteleaderless
      - alert: RelayRouteConflict
        expr: max by (job, route) (relay_problem{kind="conflict"} or relay_route_conflict) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Two instances disagree on what {{ $labels.route }} reads or sends."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relayrouteconflict
      - alert: RelaySinkFailing
        expr: >-
          max by (job, route) (relay_problem{kind="breaker_open"} or relay_breaker_open) == 1
          unless max by (job, route) (relay_paused + relay_reconnecting) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The breaker of {{ $labels.route }} is open."
          command: "relay doctor"
          runbook: docs/runbook.md#relaysinkfailing
      - alert: RelayRouteNotStarted
        expr: max by (job, route) (relay_problem{kind=~"starting|stopped|state_unreadable"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.route }} has not started, or an instance cannot read its stored state."
          command: "relay doctor"
          runbook: docs/runbook.md#relayroutenotstarted
      - alert: RelaySourceSilent
        expr: max by (job, route) (relay_problem{kind="source_silent"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The source of {{ $labels.route }} does not answer its reads."
          command: "relay doctor"
          runbook: docs/runbook.md#relaysourcesilent
      - alert: RelayNothingDelivered
        expr: max by (job, route) (relay_problem{kind=~"stalled|throttled"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.route }} has pending events, and delivers none."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relaynothingdelivered
      - alert: RelayDestinationFailing
        expr: max by (job, route) (relay_problem{kind="destination_failing"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A topic, partition or URL of {{ $labels.route }} takes no events."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relaydestinationfailing
      - alert: RelayCallsFailing
        expr: max by (job, route) (relay_problem{kind="retrying"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some events of {{ $labels.route }} keep failing."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relaycallsfailing
      - alert: RelayCheckpointNotStored
        expr: max by (job, route) (relay_problem{kind="state_unstored"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} cannot store its checkpoint."
          command: "relay doctor"
          runbook: docs/runbook.md#relaycheckpointnotstored
      - alert: RelayRouteStalled
        expr: >-
          max by (job, route) (relay_oldest_pending_age_seconds) > 900
          unless max by (job, route) (relay_paused) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.route }} is more than 15 minutes behind."
          command: "relay status {{ $labels.route }} --watch"
          runbook: docs/runbook.md#relayroutestalled
      - alert: RelayRouteLagging
        expr: >-
          max by (job, route) (relay_oldest_pending_age_seconds) > 60 <= 900
          unless max by (job, route) (relay_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} is more than a minute behind."
          command: "relay status {{ $labels.route }} --watch"
          runbook: docs/runbook.md#relayroutelagging
      - alert: RelayRouteRestarting
        expr: >-
          sum by (job, route) (increase(relay_restarts_total[5m])) > 3
          unless max by (job, route) (min_over_time(relay_reconnecting[5m])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} keeps going back to its checkpoint."
          command: "relay doctor"
          runbook: docs/runbook.md#relayrouterestarting
      - alert: RelayRoutePaused
        expr: max by (job, route) (relay_problem{kind="paused"} or relay_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} has been paused for an hour."
          command: "relay resume {{ $labels.route }}"
          runbook: docs/runbook.md#relayroutepaused

  - name: relay-events
    rules:
      - alert: RelayEventsParked
        expr: max by (job, route) (relay_problem{kind="parked"} or relay_parked_events) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} has parked events."
          command: "relay parked list {{ $labels.route }}"
          runbook: docs/runbook.md#relayeventsparked
      - alert: RelayTargetFailing
        expr: max by (job, route) (relay_problem{kind="target_failing"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The dead-letter target of {{ $labels.route }} is failing."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relaytargetfailing
      - alert: RelayEventsDeferred
        expr: max by (job, route) (relay_problem{kind="deferred"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} has deferred events."
          command: "relay parked list --deferred {{ $labels.route }}"
          runbook: docs/runbook.md#relayeventsdeferred
      - alert: RelayDeferredFull
        expr: max by (job, route) (relay_problem{kind="deferred_full"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.route }} has stopped reading, because its deferred events are at their limit."
          command: "relay parked list --deferred {{ $labels.route }}"
          runbook: docs/runbook.md#relaydeferredfull
      - alert: RelayDeadLetters
        expr: sum by (job, route) (increase(relay_dead_letters_total[15m]) - increase(relay_events_expired_total[15m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} has sent rejected events to its dead-letter target."
          command: "relay doctor"
          runbook: docs/runbook.md#relaydeadletters
      - alert: RelayEventsExpired
        expr: sum by (job, route) (increase(relay_events_expired_total[15m]) + increase(relay_events_late_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Events of {{ $labels.route }} expired before they could be delivered."
          command: "relay status {{ $labels.route }}"
          runbook: docs/runbook.md#relayeventsexpired
      - alert: RelayBrokerLostData
        expr: sum by (job, route) (increase(relay_sink_warnings_total{kind="data_loss"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "The broker may have lost messages of {{ $labels.route }} that it had acknowledged."
          command: "relay verify {{ $labels.route }}"
          runbook: docs/runbook.md#relaybrokerlostdata
      - alert: RelayChangesOutOfOrder
        expr: sum by (job, route) (increase(relay_stream_late_changes_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} got changes from Kinesis too late to put them in order."
          command: "relay doctor"
          runbook: docs/runbook.md#relaychangesoutoforder
      - alert: RelayNoEventFound
        expr: max by (job, route) (relay_stream_no_event_found) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} has read new DynamoDB items, and has never found an event among them."
          command: "relay doctor"
          runbook: docs/runbook.md#relaynoeventfound
      - alert: RelayMessagesIgnored
        expr: sum by (job, route) (increase(relay_wal_ignored_messages_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} ignored logical messages that were not transactional."
          command: "relay tail {{ $labels.route }}"
          runbook: docs/runbook.md#relaymessagesignored

  - name: relay-history
    rules:
      - alert: RelaySlotNearlyLost
        expr: max by (job, route) (relay_wal_headroom_bytes < 2^30 < relay_wal_retained_bytes)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Postgres is about to give up the slot of {{ $labels.route }}."
          command: "relay status {{ $labels.route }} --watch"
          runbook: docs/runbook.md#relayslotnearlylost
      - alert: RelayBlocksWrites
        expr: max by (job, route) (relay_wal_blocked_tables) > 0
        labels: {severity: critical}
        annotations:
          summary: "The publication of {{ $labels.route }} makes the application's updates and deletes fail."
          command: "relay doctor"
          runbook: docs/runbook.md#relayblockswrites
      - alert: RelaySlotHoldsWAL
        expr: max by (job, route) (relay_wal_retained_bytes) > 10 * 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The slot of {{ $labels.route }} holds more than 10 GiB of WAL."
          command: "relay status {{ $labels.route }} --watch"
          runbook: docs/runbook.md#relayslotholdswal
      - alert: RelayPinHoldsWAL
        expr: max by (job, route, name) (relay_pin_retained_bytes) > 10 * 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The saved checkpoint {{ $labels.name }} of {{ $labels.route }} holds more than 10 GiB of WAL."
          command: "relay checkpoint list {{ $labels.route }}"
          runbook: docs/runbook.md#relaypinholdswal
      - alert: RelayPinExpiring
        expr: min by (job, route, name) (relay_pin_expires_in_seconds) < 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The saved checkpoint {{ $labels.name }} of {{ $labels.route }} expires within an hour."
          command: "relay checkpoint list {{ $labels.route }}"
          runbook: docs/runbook.md#relaypinexpiring
      - alert: RelayOrphanedSlots
        expr: max by (job) (relay_orphaned_slots) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A replication slot of relay belongs to no route, and holds WAL."
          command: "relay doctor"
          runbook: docs/runbook.md#relayorphanedslots
      - alert: RelayStreamExpiring
        expr: min by (job, route) (relay_stream_time_left_seconds) < 6 * 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Records that {{ $labels.route }} has not delivered leave the stream within six hours."
          command: "relay status {{ $labels.route }} --watch"
          runbook: docs/runbook.md#relaystreamexpiring

  - name: relay-instances
    rules:
      - alert: RelayAbsent
        expr: absent(relay_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No instance of relay is reporting."
          command: "relay status"
          runbook: docs/runbook.md#relayabsent
      - alert: RelayInstanceDown
        expr: up{job=~".*relay.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          command: "relay status"
          runbook: docs/runbook.md#relayinstancedown
      - alert: RelayConfigRefused
        expr: relay_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and would not start on it."
          command: "relay check"
          runbook: docs/runbook.md#relayconfigrefused
      - alert: RelayCallsExhausted
        expr: avg_over_time(relay_global_waiting_routes[5m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Routes on {{ $labels.instance }} wait for the process's limit on calls."
          command: "relay status"
          runbook: docs/runbook.md#relaycallsexhausted
