# Run with `promtool test rules`. Each case lists all the alerts that are firing after 90 minutes.
rule_files: [../../configs/prometheus/alerts.yml]
evaluation_interval: 3m
tests:
  - name: a leader, a standby, and a slot with a small cap
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_leader{job="relay",instance="b",route="p/s"}', values: 0x99}
      - {series: 'relay_halted{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_halted{job="relay",instance="b",route="p/s"}', values: 0x99}
      - {series: 'relay_reconnecting{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_reconnecting{job="relay",instance="b",route="p/s"}', values: 0x99}
      - {series: 'relay_oldest_pending_age_seconds{job="relay",instance="a",route="p/s"}', values: 2x99}
      - {series: 'relay_wal_retained_bytes{job="relay",instance="a",route="p/s"}', values: 1e6x99}
      - {series: 'relay_wal_headroom_bytes{job="relay",instance="a",route="p/s"}', values: 5e8x99}
      - {series: 'relay_wal_blocked_tables{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_dead_letters_total{job="relay",instance="a",route="p/s"}', values: 7x99}
      - {series: 'relay_events_expired_total{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'up{job="relay",instance="a"}', values: 1x99}
      - {series: 'up{job="other"}', values: 0x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples: []

  - name: a halted route has no leader, and is paged for once
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_halted{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_reconnecting{job="relay",instance="a",route="p/s"}', values: 0x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayRouteHalted"}', value: 1}

  - name: an outage is not also a failing sink or a run of restarts
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_halted{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_paused{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_reconnecting{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_breaker_open{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_restarts_total{job="relay",instance="a",route="p/s"}', values: 0+12x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayRouteReconnecting"}', value: 1}

  - name: only standbys are scraped
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_halted{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_reconnecting{job="relay",instance="a",route="p/s"}', values: 0x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayRouteLeaderless"}', value: 1}

  - name: two configs disagree for longer than a deploy takes
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_route_conflict{job="relay",instance="a",route="p/s"}', values: 1x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayRouteConflict"}', value: 1}

  - name: a sink has long been failing
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_paused{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_reconnecting{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_breaker_open{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_oldest_pending_age_seconds{job="relay",instance="a",route="p/s"}', values: 0+60x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelaySinkFailing"}', value: 1}
          - {labels: '{alertname="RelayRouteStalled"}', value: 1}

  - name: a pause pages nobody
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_paused{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_reconnecting{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_breaker_open{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_oldest_pending_age_seconds{job="relay",instance="a",route="p/s"}', values: 0+60x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayRoutePaused"}', value: 1}

  - name: a route flaps, and its lag outlives a failover
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_reconnecting{job="relay",instance="a",route="p/s"}', values: 0x86 1 0 1 0}
      - {series: 'relay_restarts_total{job="relay",instance="a",route="p/s"}', values: 0+2x99}
      - {series: 'relay_oldest_pending_age_seconds{job="relay",instance="a",route="p/s"}', values: 90x87 0x9}
      - {series: 'relay_oldest_pending_age_seconds{job="relay",instance="b",route="p/s"}', values: 0x87 90x9}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayRouteRestarting"}', value: 1}
          - {labels: '{alertname="RelayRouteLagging"}', value: 1}

  - name: one event meets each mishap
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_parked_events{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_dead_letters_total{job="relay",instance="a",route="p/s"}', values: 0x85 1x9}
      - {series: 'relay_stream_late_changes_total{job="relay",instance="a",route="p/s"}', values: 0x85 1x9}
      - {series: 'relay_stream_no_event_found{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_wal_ignored_messages_total{job="relay",instance="a",route="p/s"}', values: 0x85 1x9}
      - {series: 'relay_events_expired_total{job="relay",instance="a",route="p/s"}', values: 0x99}
      - {series: 'relay_sink_warnings_total{job="relay",instance="a",route="p/s",kind="data_loss"}', values: 0x85 1x9}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayEventsParked"}', value: 1}
          - {labels: '{alertname="RelayDeadLetters"}', value: 1}
          - {labels: '{alertname="RelayChangesOutOfOrder"}', value: 1}
          - {labels: '{alertname="RelayNoEventFound"}', value: 1}
          - {labels: '{alertname="RelayMessagesIgnored"}', value: 1}
          - {labels: '{alertname="RelayBrokerLostData"}', value: 1}

  - name: expired events are dead letters too, but were not rejected
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_dead_letters_total{job="relay",instance="a",route="p/s"}', values: 0+3x99}
      - {series: 'relay_events_expired_total{job="relay",instance="a",route="p/s"}', values: 0+3x99}
      - {series: 'relay_events_late_total{job="relay",instance="a",route="p/s"}', values: 0x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayEventsExpired"}', value: 1}

  - name: history is at risk
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_wal_retained_bytes{job="relay",instance="a",route="p/s"}', values: 2e10x99}
      - {series: 'relay_wal_headroom_bytes{job="relay",instance="a",route="p/s"}', values: 5e8x99}
      - {series: 'relay_wal_blocked_tables{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_stream_time_left_seconds{job="relay",instance="a",route="p/s"}', values: 3600x99}
      - {series: 'relay_orphaned_slots{job="relay",instance="a"}', values: 1x99}
      - {series: 'relay_pin_retained_bytes{job="relay",instance="a",route="p/s",name="n"}', values: 2e10x99}
      - {series: 'relay_pin_expires_in_seconds{job="relay",instance="a",route="p/s",name="n"}', values: 600x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelaySlotNearlyLost"}', value: 1}
          - {labels: '{alertname="RelayBlocksWrites"}', value: 1}
          - {labels: '{alertname="RelaySlotHoldsWAL"}', value: 1}
          - {labels: '{alertname="RelayStreamExpiring"}', value: 1}
          - {labels: '{alertname="RelayOrphanedSlots"}', value: 1}
          - {labels: '{alertname="RelayPinHoldsWAL"}', value: 1}
          - {labels: '{alertname="RelayPinExpiring"}', value: 1}

  - name: an instance is in trouble
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_config_valid{job="relay",instance="a"}', values: 0x99}
      - {series: 'relay_global_waiting_routes{job="relay",instance="a"}', values: 2x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayConfigRefused"}', value: 1}
          - {labels: '{alertname="RelayCallsExhausted"}', value: 1}

  - name: the last instance has gone
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x60}
      - {series: 'up{job="relay",instance="a"}', values: 1x60 0x39}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayAbsent"}', value: 1}
          - {labels: '{alertname="RelayInstanceDown"}', value: 1}

  - name: each problem with no metric of its own lasts
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="a",route="p/s"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="starting"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="source_silent"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="stalled"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="destination_failing"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="retrying"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="state_unstored"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="target_failing"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="deferred"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="a",route="p/s",kind="deferred_full"}', values: 1x99}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelayRouteNotStarted"}', value: 1}
          - {labels: '{alertname="RelaySourceSilent"}', value: 1}
          - {labels: '{alertname="RelayNothingDelivered"}', value: 1}
          - {labels: '{alertname="RelayDestinationFailing"}', value: 1}
          - {labels: '{alertname="RelayCallsFailing"}', value: 1}
          - {labels: '{alertname="RelayCheckpointNotStored"}', value: 1}
          - {labels: '{alertname="RelayTargetFailing"}', value: 1}
          - {labels: '{alertname="RelayEventsDeferred"}', value: 1}
          - {labels: '{alertname="RelayDeferredFull"}', value: 1}

  - name: a standby gives the leader's problem, and a brief problem or an unknown lag pages nobody
    interval: 1m
    input_series:
      - {series: 'relay_leader{job="relay",instance="b",route="p/s"}', values: 0x99}
      - {series: 'relay_breaker_open{job="relay",instance="b",route="p/s"}', values: 0x99}
      - {series: 'relay_problem{job="relay",instance="b",route="p/s",kind="breaker_open"}', values: 1x99}
      - {series: 'relay_problem{job="relay",instance="b",route="p/s",kind="stalled"}', values: 0x89 1 0}
      - {series: 'relay_oldest_pending_age_seconds{job="relay",instance="b",route="p/s"}', values: _x79 NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RelaySinkFailing"}', value: 1}
