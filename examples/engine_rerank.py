"""Order documents by a cross-encoder's scores: `python engine_rerank.py [MODEL]`."""

import sys

from radixmesh import Engine

model = sys.argv[1] if sys.argv[1:] else "cross-encoder/ms-marco-MiniLM-L6-v2"
query = "How many people live in Berlin?"
documents = ["Berlin is known for its museums.", "Berlin has 3.7 million inhabitants."]

with Engine(model_path=model) as engine:
    results = engine.rerank([[query, document] for document in documents])

scores = [result["embedding"] for result in results]
for score, document in sorted(zip(scores, documents, strict=True), reverse=True):
    print(f"{score:6.2f}  {document}")
