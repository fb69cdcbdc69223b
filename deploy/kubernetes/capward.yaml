# capward kube render --mesh-url https://mesh.example:8081
# An example. See docs/kubernetes.md before you apply it.
apiVersion: "v1"
kind: "Namespace"
metadata:
  name: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
---
apiVersion: "v1"
kind: "ServiceAccount"
metadata:
  name: "capward-kube"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
automountServiceAccountToken: false
---
apiVersion: "v1"
kind: "ServiceAccount"
metadata:
  name: "capward-scheduler"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
automountServiceAccountToken: false
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "ClusterRole"
metadata:
  name: "capward-kube"
  labels:
    app.kubernetes.io/part-of: "capward"
rules:
- apiGroups:
  - ""
  resources:
  - "nodes"
  verbs:
  - "get"
  - "list"
  - "watch"
- apiGroups:
  - ""
  resources:
  - "namespaces"
  verbs:
  - "get"
  - "list"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "ClusterRole"
metadata:
  name: "capward-binder"
  labels:
    app.kubernetes.io/part-of: "capward"
rules:
- apiGroups:
  - ""
  resources:
  - "pods"
  verbs:
  - "list"
  - "patch"
- apiGroups:
  - ""
  resources:
  - "pods/binding"
  verbs:
  - "create"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "ClusterRole"
metadata:
  name: "capward-tenant"
  labels:
    app.kubernetes.io/part-of: "capward"
rules:
- apiGroups:
  - ""
  resources:
  - "pods"
  - "configmaps"
  - "secrets"
  verbs:
  - "get"
  - "list"
  - "watch"
  - "create"
  - "update"
  - "patch"
  - "delete"
  - "deletecollection"
- apiGroups:
  - ""
  resources:
  - "pods/log"
  - "events"
  verbs:
  - "get"
  - "list"
  - "watch"
- apiGroups:
  - "batch"
  resources:
  - "jobs"
  - "cronjobs"
  verbs:
  - "get"
  - "list"
  - "watch"
  - "create"
  - "update"
  - "patch"
  - "delete"
  - "deletecollection"
- apiGroups:
  - "apps"
  resources:
  - "deployments"
  - "replicasets"
  - "statefulsets"
  verbs:
  - "get"
  - "list"
  - "watch"
  - "create"
  - "update"
  - "patch"
  - "delete"
  - "deletecollection"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "Role"
metadata:
  name: "capward-scheduler"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
rules:
- apiGroups:
  - "coordination.k8s.io"
  resources:
  - "leases"
  verbs:
  - "create"
- apiGroups:
  - "coordination.k8s.io"
  resources:
  - "leases"
  verbs:
  - "get"
  - "update"
  resourceNames:
  - "capward-scheduler"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "ClusterRoleBinding"
metadata:
  name: "capward-kube"
  labels:
    app.kubernetes.io/part-of: "capward"
roleRef:
  apiGroup: "rbac.authorization.k8s.io"
  kind: "ClusterRole"
  name: "capward-kube"
subjects:
- kind: "ServiceAccount"
  name: "capward-kube"
  namespace: "capward"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "ClusterRoleBinding"
metadata:
  name: "capward-scheduler"
  labels:
    app.kubernetes.io/part-of: "capward"
roleRef:
  apiGroup: "rbac.authorization.k8s.io"
  kind: "ClusterRole"
  name: "system:kube-scheduler"
subjects:
- kind: "ServiceAccount"
  name: "capward-scheduler"
  namespace: "capward"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "ClusterRoleBinding"
metadata:
  name: "capward-scheduler-volumes"
  labels:
    app.kubernetes.io/part-of: "capward"
roleRef:
  apiGroup: "rbac.authorization.k8s.io"
  kind: "ClusterRole"
  name: "system:volume-scheduler"
subjects:
- kind: "ServiceAccount"
  name: "capward-scheduler"
  namespace: "capward"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "RoleBinding"
metadata:
  name: "capward-scheduler"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
roleRef:
  apiGroup: "rbac.authorization.k8s.io"
  kind: "Role"
  name: "capward-scheduler"
subjects:
- kind: "ServiceAccount"
  name: "capward-scheduler"
  namespace: "capward"
---
apiVersion: "v1"
kind: "ConfigMap"
metadata:
  name: "capward-scheduler"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
data:
  config.yaml: |
    apiVersion: "kubescheduler.config.k8s.io/v1"
    kind: "KubeSchedulerConfiguration"
    leaderElection:
      leaderElect: true
      resourceNamespace: "capward"
      resourceName: "capward-scheduler"
    percentageOfNodesToScore: 100
    profiles:
    - schedulerName: "capward"
      pluginConfig:
      - name: "DefaultPreemption"
        args:
          minCandidateNodesPercentage: 100
    extenders:
    - urlPrefix: "https://capward-kube.capward.svc:8444"
      enableHTTPS: true
      tlsConfig:
        caFile: "/etc/capward/tls/ca.crt"
        certFile: "/etc/capward/tls/tls.crt"
        keyFile: "/etc/capward/tls/tls.key"
      filterVerb: "filter"
      preemptVerb: "preempt"
      bindVerb: "bind"
      nodeCacheCapable: true
      ignorable: false
      httpTimeout: "30s"
---
apiVersion: "v1"
kind: "Service"
metadata:
  name: "capward-kube"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
spec:
  selector:
    app.kubernetes.io/name: "capward-kube"
  sessionAffinity: "ClientIP"
  ports:
  - name: "webhook"
    port: 8443
  - name: "extender"
    port: 8444
---
apiVersion: "apps/v1"
kind: "Deployment"
metadata:
  name: "capward-kube"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: "capward-kube"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "capward-kube"
      annotations:
        capward/files: "a773967489c49fd8"
    spec:
      serviceAccountName: "capward-kube"
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: "RuntimeDefault"
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: "kubernetes.io/hostname"
        whenUnsatisfiable: "ScheduleAnyway"
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: "capward-kube"
      containers:
      - name: "capward-kube"
        image: "capward:0.1.0"
        command:
        - "capward"
        - "run"
        - "kube"
        env:
        - name: "CAPWARD_URL"
          value: "https://mesh.example:8081"
        - name: "CAPWARD_API_KEY"
          valueFrom:
            secretKeyRef:
              name: "capward-kube"
              key: "api-key"
        - name: "CAPWARD_HTTP_HOST"
          value: "0.0.0.0"
        - name: "CAPWARD_HEALTH_PORT"
          value: "8080"
        - name: "CAPWARD_TLS_CERT"
          value: "/etc/capward/tls/tls.crt"
        - name: "CAPWARD_TLS_KEY"
          value: "/etc/capward/tls/tls.key"
        - name: "CAPWARD_SCHEDULER_CA"
          value: "/etc/capward/tls/ca.crt"
        ports:
        - name: "health"
          containerPort: 8080
        livenessProbe:
          httpGet:
            port: "health"
            path: "/healthz"
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet:
            scheme: "HTTPS"
            port: 8443
            path: "/readyz"
          periodSeconds: 5
          timeoutSeconds: 3
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        resources:
          requests:
            cpu: "100m"
            memory: "128Mi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - "ALL"
        volumeMounts:
        - name: "tls"
          mountPath: "/etc/capward/tls"
          readOnly: true
      volumes:
      - name: "tls"
        secret:
          secretName: "capward-kube-tls"
---
apiVersion: "apps/v1"
kind: "Deployment"
metadata:
  name: "capward-scheduler"
  namespace: "capward"
  labels:
    app.kubernetes.io/part-of: "capward"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: "capward-scheduler"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "capward-scheduler"
      annotations:
        capward/files: "a773967489c49fd8"
    spec:
      serviceAccountName: "capward-scheduler"
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: "RuntimeDefault"
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: "kubernetes.io/hostname"
        whenUnsatisfiable: "ScheduleAnyway"
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: "capward-scheduler"
      containers:
      - name: "capward-scheduler"
        image: "registry.k8s.io/kube-scheduler:v1.34.3"
        command:
        - "kube-scheduler"
        - "--config=/etc/capward/scheduler/config.yaml"
        - "--secure-port=0"
        resources:
          requests:
            cpu: "100m"
            memory: "128Mi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - "ALL"
        volumeMounts:
        - name: "tls"
          mountPath: "/etc/capward/tls"
          readOnly: true
        - name: "scheduler"
          mountPath: "/etc/capward/scheduler"
          readOnly: true
      volumes:
      - name: "tls"
        secret:
          secretName: "capward-scheduler-tls"
      - name: "scheduler"
        configMap:
          name: "capward-scheduler"
---
apiVersion: "admissionregistration.k8s.io/v1"
kind: "ValidatingWebhookConfiguration"
metadata:
  name: "capward-kube"
  labels:
    app.kubernetes.io/part-of: "capward"
webhooks:
- name: "placement.capward.internal"
  admissionReviewVersions:
  - "v1"
  clientConfig:
    service:
      namespace: "capward"
      name: "capward-kube"
      port: 8443
      path: "/admit"
  failurePolicy: "Fail"
  sideEffects: "None"
  timeoutSeconds: 5
  namespaceSelector:
    matchExpressions:
    - key: "capward/policy"
      operator: "Exists"
    - key: "kubernetes.io/metadata.name"
      operator: "NotIn"
      values:
      - "capward"
  rules:
  - apiGroups:
    - ""
    apiVersions:
    - "v1"
    operations:
    - "CREATE"
    resources:
    - "pods"
    - "pods/binding"
    - "bindings"
  - apiGroups:
    - ""
    apiVersions:
    - "v1"
    operations:
    - "UPDATE"
    resources:
    - "pods/ephemeralcontainers"
