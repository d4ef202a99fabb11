{{- range $w := include "daybreak.workloads" . | fromJsonArray }}
{{- $kind := include "daybreak.kind" $w | fromYaml }}
---
{{ toYaml $kind }}
metadata:
  {{- include "daybreak.metadata" (list $ $w.name) | nindent 2 }}
spec:
  {{- /* An upgrade must not undo what the autoscaler has done. */}}
  {{- if not $w.autoscaling }}
  replicas: {{ int $w.replicas }}
  {{- else if $.Release.IsUpgrade }}
  {{- /* But helm owns `replicas` until the autoscaler first sets it, and omitting it then would reset it to 1. */}}
  {{- $live := lookup $kind.apiVersion $kind.kind $.Release.Namespace $w.name }}
  {{- range dig "metadata" "managedFields" list $live }}
  {{- if and (eq .manager "helm") (eq .operation "Apply") (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}
  replicas: {{ int $live.spec.replicas }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- if eq $kind.kind "LeaderWorkerSet" }}
  # The leader is not ready until the other hosts have joined it.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $w.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ $w.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "daybreak.pod" (list $ $w true) | nindent 6 }}
    workerTemplate:
      {{- include "daybreak.pod" (list $ $w false) | nindent 6 }}
  {{- else }}
  selector:
    matchLabels: {daybreak/workload: {{ quote $w.name }}}
  template:
    {{- include "daybreak.pod" (list $ $w true) | nindent 4 }}
  {{- end }}
  {{- if eq $kind.kind "Deployment" }}
  strategy:
    rollingUpdate: {{ toJson $w.rollingUpdate }}
  # A first start may fetch and pack weights for hours.
  progressDeadlineSeconds: 21600
  {{- else if eq $kind.kind "StatefulSet" }}
  serviceName: {{ quote $w.name }}
  podManagementPolicy: Parallel
  {{- with $w.claim }}
  volumeClaimTemplates:
    - metadata: {name: kv}
      spec: {{ merge . (dict "accessModes" (list "ReadWriteOnce")) | toJson }}
  {{- end }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "daybreak.metadata" (list $ $w.name) | nindent 2 }}
spec:
  selector:
    matchLabels: {daybreak/workload: {{ quote $w.name }}}
  maxUnavailable: {{ toJson $w.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
