{{- define "daybreak.releaseSelector" -}}
app.kubernetes.io/name: daybreak
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* From the root, the object's name, and any more labels. */}}
{{- define "daybreak.metadata" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 | quote }}
namespace: {{ quote $root.Release.Namespace }}
labels:
  {{- include "daybreak.releaseSelector" $root | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- range slice . 2 }}
  {{- with . }}{{ toYaml . | nindent 2 }}{{ end }}
  {{- end }}
{{- end }}

{{- define "daybreak.secretKey" -}}
{{- $root := index . 0 -}}
valueFrom:
  secretKeyRef:
    name: {{ $root.Values.secrets.existing | default $root.Release.Name | quote }}
    key: {{ index . 1 }}
{{- end }}

{{/* Empty if gateways may not write their ConfigMap. `--reuse-values` gives no default for a value that the last release lacked. */}}
{{- define "daybreak.savesPromotions" }}
  {{- if dig "enabled" true (.Values.promotions | default dict) }}true{{ end }}
{{- end }}

{{/* The gateways' ServiceAccount. Empty for the namespace's default one. */}}
{{- define "daybreak.gatewayAccount" }}
  {{- .Values.serviceAccountName | default (and (include "daybreak.savesPromotions" .) (printf "%s-gateway" .Release.Name)) }}
{{- end }}

{{/* A user's value as an argument or a variable, in which the kubelet would otherwise expand $(NAME). */}}
{{- define "daybreak.text" }}
  {{- ternary . (toRawJson .) (kindIs "string" .) | replace "$" "$$" }}
{{- end }}

{{/* From a list of pod settings, as JSON. Later ones win, but lists add up, and a volume has one source. */}}
{{- define "daybreak.layered" }}
  {{- $all := dict }}
  {{- range . }}
    {{- $layer := deepCopy . }}
    {{- range $key, $list := pick $layer "tolerations" "envFrom" "volumes" "volumeMounts" }}
      {{- $_ := set $layer $key (concat (dig $key list $all) $list | uniq) }}
    {{- end }}
    {{- if hasKey $layer "cache" }}
      {{- $_ := unset $all "cache" }}
    {{- end }}
    {{- $all = mergeOverwrite $all $layer }}
  {{- end }}
  {{- toJson $all }}
{{- end }}

{{/* From the root and a workload: the fields of a pod's spec that say where and as whom it runs. */}}
{{- define "daybreak.placement" -}}
{{- $values := (index . 0).Values -}}
{{- $w := index . 1 -}}
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{ toJson $w.podSecurityContext }}
{{- with pick $w "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" }}
{{ toYaml . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* From the root and a workload. */}}
{{- define "daybreak.image" -}}
{{- $root := index . 0 -}}
{{- $image := $root.Values.image -}}
image: {{ printf "%s:%s%s" $image.repository ($image.tag | default $root.Chart.AppVersion) (index . 1).imageSuffix | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}
