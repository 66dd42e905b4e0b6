"""How all of a worker's ranks divide the routed experts, and bring each other's rows to them."""

import torch
from torch.nn import functional

from radixmesh.kernels.mixtures import Routes
from radixmesh.services.worker.group import Group, Team


def is_spread(team: Team) -> bool:
    """If so, each rank runs the whole shared expert while the routed ones' sum is exchanged."""
    return team.expert_groups > 1 or bool(team.across.handle)


def share(team: Team, count: int, width: int) -> tuple[slice, slice]:
    """This rank's experts, and its columns of each."""
    sharers = team.world.size // team.expert_groups
    group, place = divmod(team.world.rank, sharers)
    held = Group(group, team.expert_groups).share(count, "experts, as --ep-size asks")
    return held, Group(place, sharers).share(width, "expert columns")


def gather(team: Team, routes: Routes) -> Routes:
    """`team.rows` rows of each replica. Padding chooses no expert, and so takes no work."""
    if not team.across.handle:
        return routes
    x, choices = routes.x, torch.cat([routes.experts, routes.weights.view(torch.int32)], 1)
    if missing := team.rows - len(x):
        x, choices = (functional.pad(each, (0, 0, 0, missing), value=-1) for each in (x, choices))
    experts, weights = (half.contiguous() for half in team.across.gather(choices).chunk(2, 1))
    return Routes(team.across.gather(x), experts, weights.view(torch.float32))
