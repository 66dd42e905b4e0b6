"""What can be known only once the ranks have opened the model."""

import zlib

from radixmesh.errors import StartupError
from radixmesh.services.worker.group import Team
from radixmesh.services.worker.layers import Cache, Model
from radixmesh.services.worker.parts import spreading
from radixmesh.services.worker.parts.experts import Mixture
from radixmesh.services.worker.weights import Weights


def same_weights(team: Team, weights: Weights) -> None:
    own = zlib.crc32(weights.identity.encode())
    if team.world.least(own) != team.world.most(own):
        raise StartupError("the nodes differ in the model's weights: give all the same checkpoint")


def suits_model(team: Team, model: Model, caches: list[Cache]) -> None:
    if not spreading.is_spread(team):
        return
    branches = (branch for layer in getattr(model, "layers", ()) for branch in layer)
    if not any(isinstance(branch, Mixture) for branch in branches):
        flag = "--attn-dp-size" if team.across.handle else "--ep-size"
        raise StartupError(f"{flag}: this model has no experts; use --tp-size or --dp-size alone")
    if team.across.handle and any(cache.state or cache.window for cache in caches):
        raise StartupError("--attn-dp-size does not work with sliding windows or recurrent states")
