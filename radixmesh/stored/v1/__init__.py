"""Generated from protos/radixmesh/stored/v1."""
