# Tests the alert rules. Run: promtool test rules alerts.test.yaml
# Each test has series that must raise its alert, and others that must not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="daybreak", instance="a"}', values: 0x30}
      - {series: 'up{job="daybreak", instance="b"}', values: 1x30}
      - {series: 'up{job="other", instance="c"}', values: 0x30}
    alert_rule_test:
      - alertname: DaybreakServiceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: daybreak, instance: a}
            exp_annotations:
              summary: a does not answer Prometheus.

  - interval: 1m
    input_series:
      - {series: 'daybreak_ready{namespace="a", role="gateway"}', values: 0x30}
      - {series: 'daybreak_ready{namespace="a", role="prefill"}', values: 1x30}
      - {series: 'daybreak_ready{namespace="b", role="gateway", member="1"}', values: 0x30}
      - {series: 'daybreak_ready{namespace="b", role="gateway", member="2"}', values: 1x30}
      - {series: 'daybreak_ready{namespace="dead", role="gateway"}', values: 1x15 stale}
      - {series: 'daybreak_ready{namespace="edge", role="decode"}', values: 1x30}
    alert_rule_test:
      - alertname: DaybreakCannotServe
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations:
              summary: No gateway can serve. If one is running, `daybreak status` tells which workers are missing.
          - exp_labels: {severity: critical, namespace: dead}
            exp_annotations:
              summary: No gateway can serve. If one is running, `daybreak status` tells which workers are missing.

  - interval: 1m
    input_series:
      - {series: 'daybreak_request_failure_total{model_name="m", revision="new", reason="internal"}', values: 0+2x30}
      - {series: 'daybreak_request_success_total{model_name="m", revision="new"}', values: 0+100x30}
      - {series: 'daybreak_request_failure_total{model_name="m", revision="old", reason="internal"}', values: 0+2x30}
      - {series: 'daybreak_request_failure_total{model_name="m", revision="old", reason="shutting_down"}', values: 0+50x30}
      - {series: 'daybreak_request_success_total{model_name="m", revision="old"}', values: 0+1000x30}
      - {series: 'daybreak_request_failure_total{model_name="n", revision="default", reason="no_worker"}', values: 0+2x30}
      - {series: 'daybreak_request_success_total{model_name="n", revision="default"}', values: 0x30}
    alert_rule_test:
      - alertname: DaybreakRequestsFail
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m, revision: new}
            exp_annotations:
              summary: Over 1% of the requests to m (new) fail. See the gateway's log.
          - exp_labels: {severity: critical, model_name: "n", revision: default}
            exp_annotations:
              summary: Over 1% of the requests to n (default) fail. See the gateway's log.

  - interval: 1m
    input_series:
      - {series: 'daybreak_failovers_total{model_name="m", reason="step_failed"}', values: 0+1x30}
      - {series: 'daybreak_failovers_total{model_name="m", reason="worker_lost"}', values: 0x17 64x12}
      - {series: 'daybreak_failovers_total{model_name="m", reason="turned_away"}', values: 0+9x30}
    alert_rule_test:
      - alertname: DaybreakFailoversRepeat
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, reason: step_failed}
            exp_annotations:
              summary: Requests to m keep failing over (step_failed). See the workers' logs.

  - interval: 1m
    input_series:
      - {series: 'daybreak_refusals_total{namespace="a", reason="overloaded"}', values: 0+5x30}
      - {series: 'daybreak_refusals_total{namespace="b", reason="rate_limit_exceeded"}', values: 0+5x30}
    alert_rule_test:
      - alertname: DaybreakOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations:
              summary: Requests are rejected because queues are full. Add workers.

  - interval: 1m
    input_series:
      - {series: 'daybreak_time_to_first_token_seconds_bucket{model_name="slow", le="10.0"}', values: 0+90x30}
      - {series: 'daybreak_time_to_first_token_seconds_bucket{model_name="slow", le="30.0"}', values: 0+100x30}
      - {series: 'daybreak_time_to_first_token_seconds_bucket{model_name="slow", le="+Inf"}', values: 0+100x30}
      - {series: 'daybreak_time_to_first_token_seconds_bucket{model_name="quick", le="10.0"}', values: 0+99x30}
      - {series: 'daybreak_time_to_first_token_seconds_bucket{model_name="quick", le="30.0"}', values: 0+100x30}
      - {series: 'daybreak_time_to_first_token_seconds_bucket{model_name="quick", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - alertname: DaybreakSlowFirstToken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: slow}
            exp_annotations:
              summary: One in 20 requests to slow waits over 10 s for its first token. Add prefill workers.

  - interval: 1m
    input_series:
      - {series: 'daybreak_inter_token_latency_seconds_bucket{model_name="slow", le="0.5"}', values: 0+90x30}
      - {series: 'daybreak_inter_token_latency_seconds_bucket{model_name="slow", le="1.0"}', values: 0+100x30}
      - {series: 'daybreak_inter_token_latency_seconds_bucket{model_name="slow", le="+Inf"}', values: 0+100x30}
      - {series: 'daybreak_inter_token_latency_seconds_bucket{model_name="quick", le="0.5"}', values: 0+99x30}
      - {series: 'daybreak_inter_token_latency_seconds_bucket{model_name="quick", le="1.0"}', values: 0+100x30}
      - {series: 'daybreak_inter_token_latency_seconds_bucket{model_name="quick", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - alertname: DaybreakSlowTokens
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: slow}
            exp_annotations:
              summary: One in 20 tokens of slow takes over 0.5 s. Add decode workers.

  - interval: 1m
    input_series:
      - {series: 'daybreak_kv_cache_usage_perc{member="a"}', values: 0.95x30}
      - {series: 'daybreak_kv_cache_usage_perc{member="b"}', values: 0.5x17 1x12}
    alert_rule_test:
      - alertname: DaybreakKvPoolFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, member: a}
            exp_annotations:
              summary: The KV pool of a is full. Raise --kv-cache-memory-bytes, or add workers.

  - interval: 1m
    input_series:
      - {series: 'daybreak_transfer_wait_seconds_bucket{kind="prefix", le="2.5"}', values: 0+90x30}
      - {series: 'daybreak_transfer_wait_seconds_bucket{kind="prefix", le="5.0"}', values: 0+100x30}
      - {series: 'daybreak_transfer_wait_seconds_bucket{kind="prefix", le="+Inf"}', values: 0+100x30}
      - {series: 'daybreak_transfer_wait_seconds_bucket{kind="hand_over", le="2.5"}', values: 0+99x30}
      - {series: 'daybreak_transfer_wait_seconds_bucket{kind="hand_over", le="5.0"}', values: 0+100x30}
      - {series: 'daybreak_transfer_wait_seconds_bucket{kind="hand_over", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - alertname: DaybreakSlowTransfers
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, kind: prefix}
            exp_annotations:
              summary: One in 20 transfers (prefix) holds its request up for over 2.5 s. Check the network and the disks.

  - interval: 1m
    input_series:
      - {series: 'daybreak_communication_wait_seconds_total{member="a"}', values: 0+40x30}
      - {series: 'daybreak_communication_wait_seconds_total{member="b"}', values: 0+20x30}
    alert_rule_test:
      - alertname: DaybreakRanksWait
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, member: a}
            exp_annotations:
              summary: The ranks of a wait for each other over half of the time. Check their links.

  - interval: 1m
    input_series:
      - {series: 'daybreak_redis_away{namespace="a"}', values: 1x30}
      - {series: 'daybreak_redis_away{namespace="b"}', values: 0x18 1 0x10}
    alert_rule_test:
      - alertname: DaybreakRedisAway
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations:
              summary: Services cannot reach Redis. They go on, but nobody can join and no stream can be resumed.

  - interval: 1m
    input_series:
      - {series: 'daybreak_api_keys_file_broken{namespace="a"}', values: 1x30}
      - {series: 'daybreak_api_keys_file_broken{namespace="b"}', values: 0x19 1 0x10}
    alert_rule_test:
      - alertname: DaybreakKeyFileBroken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations:
              summary: A gateway cannot use its --api-keys-file, and rejects the keys that it cannot read there. See its log.

  - interval: 1m
    input_series:
      - {series: 'daybreak_promotion_save_failing{namespace="a"}', values: 1x30}
      - {series: 'daybreak_promotion_save_failing{namespace="b"}', values: 0x17 1x3 0x10}
    alert_rule_test:
      - alertname: DaybreakPromotionNotSaved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations:
              summary: A gateway cannot save the stable revision, so a restart of the mesh may undo a promotion. See its log.
