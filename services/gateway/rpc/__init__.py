"""The gRPC API, radixmesh.v1."""
