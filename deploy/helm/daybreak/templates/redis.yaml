{{- if .Values.redis.enabled }}
{{- $name := printf "%s-redis" .Release.Name }}
{{- $w := include "daybreak.layered" (list .Values.pods .Values.devices.cpu .Values.redis) | fromJson }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "daybreak.metadata" (list . $name) | nindent 2 }}
spec:
  replicas: 1
  # Two Redis pods at once would split the mesh, whereas it tolerates a short outage.
  strategy: {type: Recreate}
  selector:
    matchLabels: {daybreak/workload: {{ $name }}}
  template:
    metadata:
      labels:
        {{- include "daybreak.releaseSelector" . | nindent 8 }}
        app.kubernetes.io/component: redis
        daybreak/workload: {{ $name }}
        {{- with $w.labels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ dig "annotations" dict $w | toJson }}
    spec:
      {{- include "daybreak.placement" (list . $w) | nindent 6 }}
      containers:
        - name: redis
          {{- include "daybreak.image" (list . $w) | nindent 10 }}
          command: [redis-server]
          args: [--bind, $(POD_IP), --requirepass, $(REDIS_PASSWORD), --save, ""]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: REDIS_PASSWORD
              {{- include "daybreak.secretKey" (list . "redis-password") | nindent 14 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{ toJson .Values.redis.resources }}
          securityContext: {{ toJson $w.securityContext }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "daybreak.metadata" (list . $name) | nindent 2 }}
spec:
  selector: {daybreak/workload: {{ $name }}}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
