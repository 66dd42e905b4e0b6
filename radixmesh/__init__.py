"""Radixmesh: a language-model server built as a mesh of gRPC services."""

__version__ = "0.1.0"
