{{/* These render a pod's template and its parts. Each takes the root, a workload, and whether the pod is its
replica's leader. */}}

{{- define "daybreak.pod" -}}
{{- $root := index . 0 -}}
{{- $w := index . 1 -}}
{{- $mounts := include "daybreak.mounts" . | fromYamlArray -}}
{{- $annotations := dig "annotations" dict $w -}}
{{- if not $root.Values.monitoring.podMonitor }}
  {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $w.metricsPort)) }}
{{- end -}}
metadata:
  labels:
    {{- include "daybreak.releaseSelector" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $w.role }}
    daybreak/workload: {{ quote $w.name }}
    {{- with $w.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations: {{ toJson $annotations }}
spec:
  {{- include "daybreak.placement" . | nindent 2 }}
  {{- with ternary (include "daybreak.gatewayAccount" $root) $root.Values.serviceAccountName (eq $w.role "gateway") }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- if $w.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  # This covers the gateway's preStop sleep, the drain, and the 10 s in which a service then exits.
  terminationGracePeriodSeconds: {{ add 5 (dig "drain-timeout" 25 $w.options) 10 }}
  containers:
    - name: {{ $w.role }}
      {{- include "daybreak.image" . | nindent 6 }}
      args:
        {{- include "daybreak.args" . | nindent 8 }}
      env:
        {{- include "daybreak.env" . | nindent 8 }}
      {{- $sources := dig "envFrom" list $w }}
      {{- if and $root.Values.secrets.model (ne $w.role "kvstore") }}
        {{- $sources = append $sources (dict "secretRef" (dict "name" $root.Values.secrets.model)) }}
      {{- end }}
      envFrom: {{ toJson $sources }}
      ports:
        - {name: mesh, containerPort: {{ $w.port }}}
        - {name: metrics, containerPort: {{ $w.metricsPort }}}
        {{- if eq $w.role "gateway" }}
        - {name: http, containerPort: 8000}
        - {name: grpc, containerPort: 50051}
      lifecycle:
        # A draining gateway refuses new requests, so the Service must stop sending them first.
        preStop:
          exec: {command: [sleep, "5"]}
        {{- end }}
      # /health answers while weights are fetched and packed, so the probes need not allow for that time.
      startupProbe:
        httpGet: {path: /health, port: metrics}
        periodSeconds: 2
        failureThreshold: 60
      livenessProbe:
        httpGet: {path: /health, port: metrics}
        timeoutSeconds: 10
        failureThreshold: 12
      # A gateway stays ready while its workers restart, so that its clients wait and are not refused.
      readinessProbe:
        httpGet: {path: /ready, port: metrics}
        periodSeconds: 2
        timeoutSeconds: 5
      {{- $resources := deepCopy $w.resources }}
      {{- with $w.resource }}
        {{- $resources = merge $resources (dict "limits" (dict . $w.ranks)) }}
      {{- end }}
      resources: {{ toJson $resources }}
      securityContext: {{ toJson $w.securityContext }}
      volumeMounts:
        {{- range $mounts }}
        - {{ omit . "source" | toJson }}
        {{- end }}
        {{- with $w.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    {{- range $mounts }}
    {{- if .source }}
    - {{ merge (pick . "name") .source | toJson }}
    {{- end }}
    {{- end }}
    {{- with $w.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/* Lists the volume mounts, each with its volume's source unless a claim template provides the volume. */}}
{{- define "daybreak.mounts" -}}
{{- $values := (index . 0).Values -}}
{{- $w := index . 1 -}}
- {name: cache, mountPath: /cache, source: {{ $w.cache | default (dict "emptyDir" dict) | toJson }}}
- {name: tmp, mountPath: /tmp, source: {emptyDir: {}}}
{{- if gt (mul $w.ranks $w.hosts) 1 }}
# Collectives need more shared memory than a container's 64 MB.
- {name: shm, mountPath: /dev/shm, source: {emptyDir: {medium: Memory}}}
{{- end }}
{{- if and $values.model.volume (ne $w.role "kvstore") }}
{{- $volume := deepCopy $values.model.volume }}
{{- /* Unless the claim itself is read-only, the kubelet changes the group of every file to fsGroup. */}}
{{- with $volume.persistentVolumeClaim }}
  {{- $_ := set . "readOnly" (dig "readOnly" true .) }}
{{- end }}
- {name: models, mountPath: /models, readOnly: true, source: {{ toJson $volume }}}
{{- end }}
{{- if $w.claim }}
- {name: kv, mountPath: /kv}
{{- end }}
{{- if eq $w.role "gateway" }}
- name: promotions
  mountPath: /promotions
  readOnly: true
  source:
    projected:
      sources:
        - configMap: {name: {{ printf "%s-promotions" (index . 0).Release.Name | quote }}}
        {{- if include "daybreak.savesPromotions" (index . 0) }}
        - serviceAccountToken: {path: token}
        - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
        - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
        {{- end }}
{{- end }}
{{- $secrets := dict "mesh-tls" $values.secrets.meshTls }}
{{- if eq $w.role "gateway" }}
  {{- $secrets = merge $secrets (dict "api-tls" $values.secrets.apiTls "api-keys" $values.secrets.apiKeys) }}
{{- end }}
{{- range $name, $secret := $secrets }}
{{- if $secret }}
- {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true, source: {secret: {secretName: {{ quote $secret }}}}}
{{- end }}
{{- end }}
{{- end }}

{{/* Renders the arguments. A role's own options go here, so that one which it does not use logs a notice. */}}
{{- define "daybreak.args" -}}
{{- $secrets := (index . 0).Values.secrets -}}
{{- $w := index . 1 -}}
- serve
- --role={{ $w.role }}
- "--listen=[$(POD_IP)]:{{ $w.port }}"
- --metrics-port={{ $w.metricsPort }}
{{- if ne $w.role "kvstore" }}
- --revision-name={{ $w.revision }}
{{- end }}
{{- if gt (int $w.hosts) 1 }}
- --node-rank=$(LWS_WORKER_INDEX)
{{- /* The leader binds this address, and its DNS name may not resolve yet, so it uses its IP address. */}}
- --master-addr=$({{ ternary "POD_IP" "LWS_LEADER_ADDRESS" (index . 2) }})
{{- end }}
{{- if $w.claim }}
- --kv-dir=/kv
{{- end }}
{{- if eq $w.role "gateway" }}
- --promotions-config-map=/promotions
{{- end }}
{{- if $secrets.meshTls }}
- --mesh-ca=/secrets/mesh-tls/ca.crt
- --mesh-certfile=/secrets/mesh-tls/tls.crt
- --mesh-keyfile=/secrets/mesh-tls/tls.key
{{- end }}
{{- if and $secrets.apiTls (eq $w.role "gateway") }}
- --ssl-certfile=/secrets/api-tls/tls.crt
- --ssl-keyfile=/secrets/api-tls/tls.key
{{- end }}
{{- if and $secrets.apiKeys (eq $w.role "gateway") }}
- --api-keys-file=/secrets/api-keys/keys.toml
{{- end }}
{{- range $name, $value := $w.options }}
{{- if has $name $w.ownOptions }}
{{- if not (kindIs "bool" $value) }}
- {{ printf "--%s=%s" $name (include "daybreak.text" $value) | toJson }}
{{- else if $value }}
- --{{ $name }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Renders the variables: secrets, the model, and the options that roles share. */}}
{{- define "daybreak.env" -}}
{{- $root := index . 0 -}}
{{- $w := index . 1 -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- name: DAYBREAK_MESH_TOKEN
  {{- include "daybreak.secretKey" (list $root "mesh-token") | nindent 2 }}
{{- if eq $w.role "gateway" }}
- name: DAYBREAK_API_KEY
  {{- include "daybreak.secretKey" (list $root "api-key") | nindent 2 }}
{{- end }}
{{- if $root.Values.redis.enabled }}
- name: REDIS_PASSWORD
  {{- include "daybreak.secretKey" (list $root "redis-password") | nindent 2 }}
- name: DAYBREAK_REDIS
  value: redis://:$(REDIS_PASSWORD)@{{ $root.Release.Name }}-redis:6379
{{- else }}
- name: DAYBREAK_REDIS
  {{- include "daybreak.secretKey" (list $root "redis-url") | nindent 2 }}
{{- end }}
{{- $variables := dict "XDG_CACHE_HOME" "/cache" "XDG_STATE_HOME" "/cache/state" }}
{{- if ne $w.role "kvstore" }}
  {{- $variables = merge $variables (dict "DAYBREAK_MODEL" $w.model.source "DAYBREAK_SERVED_MODEL_NAME" $w.model.name) }}
  {{- with $w.model.revision }}
    {{- $_ := set $variables "DAYBREAK_REVISION" . }}
  {{- end }}
{{- end }}
{{- range $name, $value := $w.options }}
  {{- /* A switch that is off has no argument, and one such as async-scheduling may be on by default. */}}
  {{- if or (not (has $name $w.ownOptions)) (eq (toJson $value) "false") }}
    {{- $_ := set $variables (printf "DAYBREAK_%s" (upper $name | replace "-" "_")) $value }}
  {{- end }}
{{- end }}
{{- range $name, $value := mergeOverwrite $variables $w.env }}
- name: {{ quote $name }}
  value: {{ include "daybreak.text" $value | toJson }}
{{- end }}
{{- end }}
