apiVersion: v2
name: capward
description: The services of a capward mesh, on your own NATS and Redis
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
