{{- range $w := include "daybreak.workloads" . | fromJsonArray }}
{{- with $w.autoscaling }}
{{- $prometheus := required "Autoscaling asks Prometheus. Set monitoring.prometheusUrl." $.Values.monitoring.prometheusUrl }}
{{- if lt (int .maxReplicas) (int $w.replicas) }}
  {{- fail (printf "%s has more replicas than autoscaling.maxReplicas. Raise that." $w.name) }}
{{- end }}
{{- $own := printf "namespace=%q, daybreak_workload=%q" $.Release.Namespace $w.name }}
{{- $atGateway := printf "namespace=%q, daybreak_workload=\"%s-gateway\", revision=%q" $.Release.Namespace $.Release.Name $w.revision }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "daybreak.metadata" (list $ $w.name) | nindent 2 }}
spec:
  scaleTargetRef: {{ include "daybreak.kind" $w | fromYaml | merge (dict "name" $w.name) | toJson }}
  minReplicaCount: {{ int $w.replicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson . }}
  {{- end }}
  triggers:
    {{- with .queue }}
    # Running requests count too, or a role with just enough replicas would have an empty queue and scale down.
    - name: queue
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ toJson $prometheus }}
        threshold: {{ toJson . | quote }}
        # While no series is scraped, the replica count stays as it is.
        ignoreNullValues: "false"
        query: >-
          sum(daybreak_num_requests_running{ {{- $own -}} })
          {{- /* A gateway's running requests include those in its queue, and a store node has none. */}}
          {{- if not (has $w.role (list "gateway" "kvstore")) }}
          + sum(daybreak_num_requests_waiting{ {{- $own -}} })
          {{- end }}
          {{- /* Gateways send decode only as many requests as it can run, so its backlog is in their queues. */}}
          {{- if eq $w.role "decode" }}
          + (sum(daybreak_num_requests_waiting{ {{- $atGateway -}} }) or vector(0))
          {{- end }}
    {{- end }}
    {{- with .latency }}
    {{- if has $w.role (list "gateway" "kvstore") }}
      {{- fail (printf "%s has no latency that more of it would lower. Scale it on its queue." $w.role) }}
    {{- end }}
    - name: latency
      type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ toJson $prometheus }}
        threshold: {{ toJson . | quote }}
        # With no traffic the quantile is NaN, which the comparison drops and KEDA then takes as 0.
        query: >-
          histogram_quantile(0.9, sum by (le) (rate(
          {{- if eq $w.role "decode" -}}
          daybreak_inter_token_latency_seconds_bucket{ {{- $atGateway -}} }
          {{- else -}}
          daybreak_request_queue_time_seconds_bucket{ {{- $own -}} }
          {{- end -}}
          [2m]))) >= 0
    {{- end }}
{{- end }}
{{- end }}
