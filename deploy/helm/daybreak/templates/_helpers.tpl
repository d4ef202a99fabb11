{{- define "daybreak.releaseSelector" -}}
app.kubernetes.io/name: daybreak
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Renders an object's metadata. Takes the root, the object's name, and any dicts of further labels. */}}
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

{{/* Renders a variable's reference to the release's Secret. Takes the root and the key. */}}
{{- define "daybreak.secretKey" -}}
{{- $root := index . 0 -}}
valueFrom:
  secretKeyRef:
    name: {{ $root.Values.secrets.existing | default $root.Release.Name | quote }}
    key: {{ index . 1 }}
{{- end }}

{{/* Gives "true" if gateways may write their ConfigMap, and otherwise nothing. `promotions` may be missing, since
`--reuse-values` gives no default for a value that the installed chart lacked. */}}
{{- define "daybreak.savesPromotions" }}
  {{- if dig "enabled" true (.Values.promotions | default dict) }}true{{ end }}
{{- end }}

{{/* Gives the name of the gateways' ServiceAccount, or nothing for the namespace's default one. */}}
{{- define "daybreak.gatewayAccount" }}
  {{- .Values.serviceAccountName | default (and (include "daybreak.savesPromotions" .) (printf "%s-gateway" .Release.Name)) }}
{{- end }}

{{/* Gives a user's value as text for an argument or a variable, escaped so that the kubelet does not expand $(NAME). */}}
{{- define "daybreak.text" }}
  {{- ternary . (toRawJson .) (kindIs "string" .) | replace "$" "$$" }}
{{- end }}

{{/* Merges a list of pod settings, and gives JSON. Later ones win, but tolerations, envFrom, volumes and volumeMounts
are concatenated, and `cache` is replaced whole, since a volume has one source. */}}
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

{{/* Renders the fields of a pod's spec that say where and as whom it runs. Takes the root and a workload. */}}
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

{{/* Renders a container's image and pull policy. Takes the root and a workload. */}}
{{- define "daybreak.image" -}}
{{- $root := index . 0 -}}
{{- $image := $root.Values.image -}}
image: {{ printf "%s:%s%s" $image.repository ($image.tag | default $root.Chart.AppVersion) (index . 1).imageSuffix | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}
