{{- $name := printf "%s-promotions" .Release.Name }}
{{- $listed := dict }}
{{- range .Values.revisions }}
  {{- $model := include "daybreak.modelName" (list $.Values .) }}
  {{- $_ := set $listed $model (append (dig $model list $listed) .name) }}
{{- end }}
# Gateways add the key promotions.jsonl. The chart does not own that key, so an upgrade leaves it alone.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "daybreak.metadata" (list . $name) | nindent 2 }}
data:
  name: {{ quote $name }}
  # This list is here, and not among the gateways' arguments, so that adding a revision restarts nothing.
  revisions.json: {{ toJson $listed | quote }}
{{- if include "daybreak.savesPromotions" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "daybreak.metadata" (list . $name) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote $name }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "daybreak.metadata" (list . $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "daybreak.gatewayAccount" . | quote }}
    namespace: {{ quote .Release.Namespace }}
{{- if not .Values.serviceAccountName }}
---
# Gateways get an account of their own, since any other pod may hold the default account's token.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "daybreak.metadata" (list . (include "daybreak.gatewayAccount" .)) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
