import random

import pytest

from radixmesh.services.gateway import limits
from radixmesh.services.gateway.admission import Admission
from radixmesh.services.gateway.errors import ApiError
from radixmesh.services.gateway.tenants import Tenant


def test_a_rate_allows_a_minutes_worth_at_once_and_says_how_long_a_debt_takes():
    now = [0.0]
    admission, tenant = Admission(lambda: now[0]), Tenant("a", tokens_per_minute=600)
    admission.enter(tenant, 1, 0).leave(590)
    (place := admission.enter(tenant, 1, 0)).spend(110)
    with pytest.raises(ApiError) as caught:
        admission.enter(tenant, 1, 0)
    assert (caught.value.code, caught.value.retry_seconds) == ("rate_limit_exceeded", 10)
    place.leave(0)  # It never ran, so its prompt is given back.
    admission.enter(tenant, 1, 0).leave(110)
    now[0] = 10
    admission.enter(tenant, 1, 0).leave(0)
    now[0] = 1e6  # Idle time saves up no more than a minute's worth.
    admission.enter(tenant, 1, 0).leave(601)
    with pytest.raises(ApiError, match="600 tokens a minute"):
        admission.enter(tenant, 1, 0)


def test_a_tenant_that_fills_the_gateway_leaves_another_its_share():
    admission, flood, other = Admission(), Tenant("flood", weight=3), Tenant("other")
    admission.enter(flood, limits.OPEN_SEQUENCES, 0).resize(limits.OPEN_BYTES)
    (place := admission.enter(other, limits.OPEN_SEQUENCES // 4, 0)).resize(limits.OPEN_BYTES // 4)
    for tenant in flood, other:
        with pytest.raises(ApiError, match="too many"):
            admission.enter(tenant, 1, 0)
    with pytest.raises(ApiError, match="too many"):
        place.resize(limits.OPEN_BYTES // 4 + 1)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_held_is_bounded_and_all_comes_back(seed):
    rng, admission, places = random.Random(seed), Admission(), []
    tenants = [Tenant(str(number), weight=4.0**number) for number in range(6)]
    for step in range(1200):
        try:
            places.append(admission.enter(tenants[step // 200], rng.randint(1, 400), 0))
            places[-1].resize(rng.randrange(limits.OPEN_BYTES // 40))
        except ApiError:
            if rng.random() < 0.1:
                rng.choice(places).leave(0)
        assert admission.sequences <= 2 * limits.OPEN_SEQUENCES
        assert admission.size <= 2 * limits.OPEN_BYTES
    assert admission.sequences > limits.OPEN_SEQUENCES
    for place in places:
        place.leave(0)
    assert admission.sequences == admission.size == 0
