{{- $labels := .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "daybreak.metadata" (list . .Release.Name $labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "daybreak.releaseSelector" . | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  # This becomes the label daybreak_workload, by which the autoscaling queries select their series.
  podTargetLabels: [daybreak/workload]
  podMetricsEndpoints:
    - {port: metrics, interval: 10s}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "daybreak.metadata" (list . .Release.Name $labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $name := printf "%s-dashboard" .Release.Name }}
  {{- include "daybreak.metadata" (list . $name (merge (dict "grafana_dashboard" "1") $labels)) | nindent 2 }}
data:
  daybreak.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
