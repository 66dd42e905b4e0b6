apiVersion: v2
name: radixmesh
description: A language-model server built as a mesh of gRPC services
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
