"""Generated from protos/radixmesh/v1: the public API."""
