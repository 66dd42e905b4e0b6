"""`--load-format remote_instance`, from a seed in this process."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

import pytest

from radixmesh.files import network
from radixmesh.services.worker.weights.replicas.seed import Offer, offering
from tests.families import CASES, other
from tests.families.trial import load
from tests.quantization.kept import FOLDER
from tests.support.checkpoints import tiny_encoder
from tests.support.pace import THOROUGH
from tests.support.ports import free_ports
from tests.updates.support import hold, retrain
from tests.weights.helpers import assert_same, command, read, refusal, settings_for

FAMILIES = sorted(CASES.keys() - other.CASES) if THOROUGH else ["gpt_oss", "falcon_h1"]
SECRET = "a-secret-of-some-length"


@contextmanager
def seed_of(folder, rank=0, keeper=None, **flags):
    """Its `flags` are those of a copy."""
    [port], built = free_ports(1), read(folder, rank, **flags)
    address, loop, stack = f"127.0.0.1:{port - rank}", asyncio.new_event_loop(), AsyncExitStack()
    copying = flags | {"load_format": "remote_instance", "seed_instance_address": address}
    offer = Offer(built.scope.weights, built.model, built.head)
    seed = SimpleNamespace(built=built, flags=copying, offer=offer)
    seed.stop = lambda: asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
    settings = settings_for(folder, weights_address=address, **flags)
    serving = stack.enter_async_context(offering(settings, rank, lambda: (keeper or seed).offer))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(serving, loop).result()
    try:
        yield seed
    finally:
        seed.stop()
        loop.call_soon_threadsafe(loop.stop)


def assert_copies(folder, rank=0, **flags):
    with seed_of(folder, rank, **flags) as seed:
        for path in () if folder.is_relative_to(FOLDER) else folder.glob("*.safetensors"):
            path.unlink()
        assert_same(read(folder, rank, **seed.flags), seed.built)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_rank_copies_the_same_rank(tmp_path, name):
    CASES[name](tmp_path)
    assert_copies(tmp_path, 1, tp_size=2)


@pytest.mark.parametrize("name", ["awq", "gptq-ordered", "gptq-mixed"])
def test_a_quantized_checkpoint(name):
    assert_copies(FOLDER / name, 1, tp_size=2)


@pytest.mark.parametrize(
    "flags",
    [{"quantization": "fp8", "dtype": "bfloat16"}, {"load_format": "dummy", "random_seed": 4}],
)
def test_weights_that_are_in_no_file(tmp_path, flags):
    CASES["mixtral"](tmp_path)
    assert_copies(tmp_path, **flags)


def test_a_copy_gets_what_its_seed_runs_now(plain, tmp_path):
    engine = load(plain, weights_address="127.0.0.1:1")  # Only `seed_of` listens.
    with seed_of(plain, keeper=engine.keeper) as seed:
        assert not hold(engine, retrain(plain, tmp_path), released=["weights"])
        assert "replaced or released" in refusal(plain, **seed.flags)
        assert not hold(engine)
        copy, expected = read(plain, **seed.flags), read(tmp_path)
    expected.scope.weights.identity = engine.info.weights_id
    assert_same(copy, expected)


def test_no_tensor_is_lost_under_a_copy(plain):
    with seed_of(plain) as seed:
        patch = min(plain.glob("*.safetensors"))
        assert "take no single tensors" in hold(load(plain, **seed.flags), patches=[patch])


def test_an_encoder(tmp_path):
    tiny_encoder(labels=2).save_pretrained(tmp_path)
    assert_copies(tmp_path, **dict.fromkeys(["page_size", "max_total_tokens", "context_length"]))


def test_another_secret_and_other_flags_are_refused_by_name(plain):
    with seed_of(plain, link_secret=SECRET) as seed:
        for changes, cause in [
            ({"link_secret": None}, "give every service the same --link-secret"),
            ({"link_tls": True}, "--link-tls"),
            ({"tp_size": 2}, "--tp-size is 1 there, and 2 here"),
            ({"dtype": "float16"}, "--dtype is float32 there, and float16 here"),
            ({"quantization": "fp8"}, "--quantization is auto there, and fp8 here"),
        ]:
            assert cause in refusal(plain, **seed.flags | changes)
    assert "it is down" in refusal(plain, **seed.flags)


@pytest.mark.parametrize(
    ("fate", "cause"),
    [("dies", "has gone"), ("hangs", "no answer for 1 s"), ("updates", "were replaced")],
)
def test_a_seed_that_fails_halfway(plain, monkeypatch, fate, cause):
    def take(offer, parcels):
        if next(countdown, None) == 0:
            {"dies": seed.stop, "hangs": lambda: time.sleep(2), "updates": offer.withdraw}[fate]()
        return real(offer, parcels)

    real, countdown = Offer.take, reversed(range(12))
    monkeypatch.setattr(Offer, "take", take)
    monkeypatch.setattr(network, "PATIENCE_SECONDS", 1 if fate == "hangs" else 30)
    with seed_of(plain) as seed:
        assert cause in refusal(plain, **seed.flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--load-format remote_instance", "--seed-instance-address go together"),
        ("--weights-address 0.0.0.0:1", "is beyond loopback"),
        ("--weights-address 127.0.0.1:1 --decryption-key-file key", "it needs --link-tls"),
        ("--load-format dummy --decryption-key-file key", "reads no file"),
    ],
)
def test_flags_that_do_not_fit(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        command("serve", "./nowhere", *flags.split())
