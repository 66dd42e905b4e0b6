"""Files as the first version of each format has them. They must open for ever: never rewrite them.

`encrypted` is a tiny random Llama, and `shards` is the same with `--tp-size 2 --torchao-config
int4wo-32`. A new version of a format adds a folder.
"""

import hashlib
from pathlib import Path

import torch
from redis import Redis

from radixmesh.files import LocalFolder, open_folder
from radixmesh.files.encryption import Decrypted, read_key
from radixmesh.services.worker.layers import Linear
from radixmesh.services.worker.tensors import find
from tests.weights.helpers import read

SAMPLES = Path(__file__).parent / "samples" / "1"
KEY = str(SAMPLES / "key.txt")


def test_encrypted_weights():
    folder = Decrypted(LocalFolder(SAMPLES / "encrypted"), read_key(KEY, ""), "model.safetensors")
    digest = hashlib.sha256(folder.open("model.safetensors").read(0, 1 << 20))
    assert digest.hexdigest().startswith("2da04f19d7b566b5ccfe8d7ac191cd1b")


def test_shards():
    for rank in 0, 1:
        ours = read(SAMPLES / "shards", rank, tp_size=2, torchao_config="int4wo-32").model
        exact = read(SAMPLES / "encrypted", rank, tp_size=2, decryption_key_file=KEY).model
        assert torch.equal(ours.embedding.weight, exact.embedding.weight)
        pairs = [*zip(*(find(one.layers, Linear).values() for one in (ours, exact)), strict=True)]
        errors = [(one.weight.dequantize() - other.weight).abs().max() for one, other in pairs]
        assert 0 < max(errors) < 0.04  # Half a step of 4 bits.


def test_a_model_in_redis(redis):
    with Redis("127.0.0.1", redis.port) as client:
        client.hset("radixmesh:weights:old", mapping={"version": 1, "/file": "1048515 ab12"})
        client.set("radixmesh:weights:old:ab12:0", b"a" * 1_048_511 + b"b")
        client.set("radixmesh:weights:old:ab12:1", b"cde")
    assert open_folder(f"{redis.url}/old").open("file").read(1_048_510, 9) == b"abcde"
