"""Generated from protos/radixmesh/v1alpha: the calls for operators, which may still change."""
