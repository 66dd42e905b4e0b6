"""The offline Engine: a mesh of the caller's own, with SGLang's methods and results."""

from radixmesh.engine.engine import Engine, ScoreResult

__all__ = ["Engine", "ScoreResult"]
