"""Generated from protos/radixmesh/mesh/v1."""
