{{/*
Gives every workload, as a JSON list. A workload is one role's merged values, with these derived keys added:

  name, role, revision, model     the gateway and the store go with the first revision
  options, ownOptions             all its options, and the names of those that the role itself sets
  hosts, ranks, members           pods in a replica, processes that compute in a pod, and mesh ports in use
  port, metricsPort               different for each role, so that roles can share a host's network
*/}}
{{- define "daybreak.workloads" }}
  {{- include "daybreak.check" . }}
  {{- $all := list }}
  {{- range $number, $revision := .Values.revisions }}
    {{- $roles := list "vision" "prefill" "decode" }}
    {{- if eq $number 0 }}
      {{- $roles = concat (list "gateway") $roles (list "kvstore") }}
    {{- end }}
    {{- range $role := $roles }}
      {{- $workload := include "daybreak.workload" (list $ $revision $role) | fromJson }}
      {{- if $workload.replicas }}
        {{- $all = append $all $workload }}
      {{- else if $workload.autoscaling }}
        {{- fail (printf "%s has autoscaling and 0 replicas. Give it at least 1." $role) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- include "daybreak.checkHostNetwork" (list . $all) }}
  {{- toJson $all }}
{{- end }}

{{/* Gives one workload as JSON. Takes the root, an entry of `revisions`, and a role. */}}
{{- define "daybreak.workload" }}
  {{- $root := index . 0 }}
  {{- $revision := index . 1 }}
  {{- $role := index . 2 }}
  {{- $values := $root.Values }}
  {{- $isWorker := has $role (list "vision" "prefill" "decode") }}

  {{- $options := dict }}
  {{- range list $values (get $values $role) $revision (dig $role dict $revision) }}
    {{- range $name, $value := .options }}
      {{- $_ := set $options $name $value }}
    {{- end }}
  {{- end }}
  {{- /* A store node has no /models mount, and every role refuses a path to a missing file. */}}
  {{- if eq $role "kvstore" }}
    {{- $_ := unset $options "chat-template" }}
  {{- end }}
  {{- $device := ternary (dig "device" "cpu" $options | replace "auto" "cpu") "cpu" $isWorker }}
  {{- $layers := list $values.pods (get $values.devices $device) (get $values $role) (dig $role dict $revision) }}
  {{- $w := include "daybreak.layered" $layers | fromJson }}

  {{- $sizes := dict }}
  {{- range list "tensor-parallel-size" "pipeline-parallel-size" "data-parallel-size" "nnodes" }}
    {{- $_ := set $sizes . (ternary (dig . 1 $options) 1 (has $role (list "prefill" "decode")) | int) }}
  {{- end }}
  {{- $members := get $sizes "data-parallel-size" }}
  {{- $ranks := mul $members (get $sizes "tensor-parallel-size") (get $sizes "pipeline-parallel-size") }}
  {{- if mod $ranks $sizes.nnodes }}
    {{- fail (printf "%s has %d ranks, which nnodes (%d) does not divide. Change it or the parallel sizes." $role $ranks $sizes.nnodes) }}
  {{- end }}

  {{- $name := printf "%s-%s" $root.Release.Name $role }}
  {{- if and $isWorker (ne $revision.name "default") }}
    {{- $name = printf "%s-%s" $name $revision.name }}
  {{- end }}
  {{- if gt (len $name) 46 }}
    {{- fail (printf "%s is over 46 characters, too long for its pods' labels. Shorten the release's name or the revision's." $name) }}
  {{- end }}

  {{- $source := dig "model" "source" $values.model.source $revision }}
  {{- /* A commit belongs to its source, so an entry with another source does not inherit it. */}}
  {{- $ref := dig "model" "revision" (ternary (dig "revision" "" $values.model) "" (eq $source $values.model.source)) $revision }}
  {{- if not $options.insecure }}
    {{- if and (regexMatch "^edge(-|$)" (dig "zone" "" $options | toString)) (not $values.secrets.meshTls) }}
      {{- fail "An edge sends prompts to other zones. Set secrets.meshTls, or on a private network options.insecure." }}
    {{- end }}
    {{- if and $options.zone $values.redis.enabled }}
      {{- fail "A named zone needs TLS to Redis, which the chart's own Redis lacks. Leave options.zone out, or set redis.enabled to false and give a rediss:// URL." }}
    {{- end }}
    {{- if and (eq (get $options "kv-transport" | toString) "mooncake") (ne $role "gateway") }}
      {{- fail "Mooncake's ports have no authentication. Set options.insecure, and keep the network policy on." }}
    {{- end }}
  {{- end }}
  {{- $number := get (dict "gateway" 0 "vision" 1 "kvstore" 2 "prefill" 3 "decode" 4) $role }}
  {{- $derived := dict
    "name" $name
    "role" $role
    "revision" $revision.name
    "model" (dict "source" $source "revision" $ref "name" (include "daybreak.modelName" (list $values $revision)))
    "options" $options
    "ownOptions" (keys (dig "options" dict $w))
    "hosts" $sizes.nnodes
    "ranks" (div $ranks $sizes.nnodes)
    "members" $members
    "port" (index (list 7000 7001 7002 7100 7500) $number)
    "metricsPort" (add 9500 $number)
  }}
  {{- range $key, $value := $derived }}
    {{- $_ := set $w $key $value }}
  {{- end }}
  {{- toJson $w }}
{{- end }}

{{/* Gives a revision's model name in the API. Takes the values and an entry of `revisions`. */}}
{{- define "daybreak.modelName" }}
  {{- $model := (index . 0).model }}
  {{- dig "model" "name" $model.name (index . 1) | default (dig "model" "source" $model.source (index . 1)) }}
{{- end }}

{{/* Fails on the mistakes in the values that the schema cannot express. */}}
{{- define "daybreak.check" }}
  {{- if not (or .Values.redis.enabled .Values.secrets.existing) }}
    {{- fail "redis.enabled is false, so secrets.existing must name a Secret that has redis-url." }}
  {{- end }}
  {{- $names := list }}
  {{- range .Values.revisions }}
    {{- if has .name $names }}
      {{- fail (printf "Two revisions are named %s. Give each its own name." .name) }}
    {{- end }}
    {{- $names = append $names .name }}
    {{- if and (dig "model" "source" "" .) (not (dig "model" "name" $.Values.model.name .)) }}
      {{- fail (printf "Revision %s has its own source. Set model.name, which says whose revision it is." .name) }}
    {{- end }}
    {{- $source := dig "model" "source" $.Values.model.source . }}
    {{- if regexMatch "://(.*[?]|.*:.*@)" $source }}
      {{- fail "A model's URL has a password or a query, which anyone who reads pods would see. Use secrets.model." }}
    {{- end }}
    {{- if and (hasPrefix "/models" $source) (not $.Values.model.volume) }}
      {{- fail "The model is under /models, where nothing is mounted. Set model.volume." }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Fails if the network policy would block a hostNetwork pod, whose calls come from its node's address and match
no pod selector. Takes the root and the list of workloads. */}}
{{- define "daybreak.checkHostNetwork" }}
  {{- $values := (index . 0).Values }}
  {{- $onHost := list }}
  {{- $guarded := $values.redis.enabled }}
  {{- range index . 1 }}
    {{- if .hostNetwork }}
      {{- $onHost = append $onHost .name }}
    {{- else }}
      {{- $guarded = true }}
    {{- end }}
  {{- end }}
  {{- if and $onHost $guarded $values.networkPolicy.enabled (not $values.networkPolicy.peers) }}
    {{- fail (printf "%s has hostNetwork, so the network policy would keep it from Redis or the other pods. Give the nodes' addresses as an ipBlock in networkPolicy.peers." (first $onHost)) }}
  {{- end }}
{{- end }}

{{/* Gives a workload's apiVersion and kind. Store nodes are a StatefulSet, so that each keeps its disk and blocks. */}}
{{- define "daybreak.kind" }}
  {{- if gt (int .hosts) 1 -}}
    {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet}
  {{- else -}}
    {apiVersion: apps/v1, kind: {{ ternary "StatefulSet" "Deployment" (eq .role "kvstore") }}}
  {{- end }}
{{- end }}
