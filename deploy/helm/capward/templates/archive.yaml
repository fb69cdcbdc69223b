{{- if not .Values.evidence.archive.existingClaim -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "capward.metadata" (dict "root" . "name" "archive") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # it has the only full copy of old evidence
spec: {{- include "capward.claim" .Values.evidence.archive | nindent 2 }}
{{- end }}
