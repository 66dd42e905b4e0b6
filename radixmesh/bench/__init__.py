"""`radixmesh bench`: the standard workloads (suite) and load on any OpenAI server (load)."""
