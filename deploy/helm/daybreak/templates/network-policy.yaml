{{- if .Values.networkPolicy.enabled }}
{{- $release := include "daybreak.releaseSelector" . | fromYaml }}
{{- $mesh := prepend .Values.networkPolicy.peers (dict "podSelector" (dict "matchLabels" $release)) | toJson }}
{{- range $w := include "daybreak.workloads" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "daybreak.metadata" (list $ $w.name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {daybreak/workload: {{ quote $w.name }}}
  policyTypes: [Ingress]
  ingress:
    - from: {{ $mesh }}
      {{- /* Mooncake listens on ports of its own choice. */}}
      {{- if or (eq $w.role "gateway") (ne (get $w.options "kv-transport") "mooncake") }}
      ports:
        {{- /* A port for each data-parallel replica, and then one for each of the pod's ranks. */}}
        - {port: {{ $w.port }}{{ if gt (mul $w.ranks $w.hosts) 1 }}, endPort: {{ add $w.port $w.members $w.ranks -1 }}{{ end }}}
      {{- end }}
    - from: {{ toJson $.Values.networkPolicy.scrapers }}
      ports: [{port: metrics}]
    {{- if eq $w.role "gateway" }}
    - from: {{ toJson $.Values.networkPolicy.clients }}
      ports: [{port: http}, {port: grpc}]
    {{- end }}
    {{- if gt (int $w.hosts) 1 }}
    # Collectives use free ports and cannot be authenticated, so this rule is all that guards them.
    - from:
        - podSelector:
            matchLabels: {daybreak/workload: {{ quote $w.name }}}
    {{- end }}
{{- end }}
{{- if .Values.redis.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "daybreak.metadata" (list . (printf "%s-redis" .Release.Name)) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {daybreak/workload: {{ .Release.Name }}-redis}
  policyTypes: [Ingress]
  ingress:
    - from: {{ $mesh }}
      ports: [{port: redis}]
{{- end }}
{{- end }}
