# Prometheus rules for Daybreak. docs/monitoring.md lists them, and alerts.test.yaml tests them.
# Each rule keeps the `namespace` label, so that one Prometheus can watch several meshes.
groups:
  - name: daybreak
    rules:
      - alert: DaybreakServiceDown
        expr: up{job=~".*daybreak.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      - alert: DaybreakCannotServe
        # A dead or starting gateway has no series, so this looks for namespaces that had one in the last hour.
        expr: |
          max by (namespace) (last_over_time(daybreak_ready{role="gateway"}[1h]))
          unless on (namespace) daybreak_ready{role="gateway"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can serve. If one is running, `daybreak status` tells which workers are missing.

      - alert: DaybreakRequestsFail
        # These reasons are not faults: a draining gateway's streams resume elsewhere, and clients set their deadlines.
        expr: |
          sum by (namespace, model_name, revision) (
            rate(daybreak_request_failure_total{reason!~"shutting_down|resumed_elsewhere|deadline_exceeded"}[5m]))
          > 0.01 * sum by (namespace, model_name, revision) (rate(daybreak_request_success_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests to {{ $labels.model_name }} ({{ $labels.revision }}) fail. See the gateway's log.

      - alert: DaybreakFailoversRepeat
        # The failovers from one worker's crash end before this fires. `turned_away` comes from a drain.
        expr: sum by (namespace, model_name, reason) (rate(daybreak_failovers_total{reason!="turned_away"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.model_name }} keep failing over ({{ $labels.reason }}). See the workers' logs.

      - alert: DaybreakOverloaded
        expr: sum by (namespace) (rate(daybreak_refusals_total{reason="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are rejected because queues are full. Add workers.

      - alert: DaybreakSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model_name, le) (rate(daybreak_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One in 20 requests to {{ $labels.model_name }} waits over 10 s for its first token. Add prefill workers.

      - alert: DaybreakSlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model_name, le) (rate(daybreak_inter_token_latency_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One in 20 tokens of {{ $labels.model_name }} takes over 0.5 s. Add decode workers.

      - alert: DaybreakKvPoolFull
        # Above this usage, a worker asks the gateways to hold requests back.
        expr: avg_over_time(daybreak_kv_cache_usage_perc[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV pool of {{ $labels.member }} is full. Raise --kv-cache-memory-bytes, or add workers.

      - alert: DaybreakSlowTransfers
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, kind, le) (rate(daybreak_transfer_wait_seconds_bucket[5m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One in 20 transfers ({{ $labels.kind }}) holds its request up for over 2.5 s. Check the network and the disks.

      - alert: DaybreakRanksWait
        expr: rate(daybreak_communication_wait_seconds_total[5m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The ranks of {{ $labels.member }} wait for each other over half of the time. Check their links.

      - alert: DaybreakRedisAway
        expr: max by (namespace) (daybreak_redis_away) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Services cannot reach Redis. They go on, but nobody can join and no stream can be resumed.

      - alert: DaybreakKeyFileBroken
        expr: max by (namespace) (daybreak_api_keys_file_broken) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A gateway cannot use its --api-keys-file, and rejects the keys that it cannot read there. See its log.

      - alert: DaybreakPromotionNotSaved
        expr: max by (namespace) (daybreak_promotion_save_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A gateway cannot save the stable revision, so a restart of the mesh may undo a promotion. See its log.
