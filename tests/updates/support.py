"""Versions of one tiny model, and the calls that a trainer makes."""

import json
import shutil
import urllib.error
import urllib.request

import torch
from safetensors.torch import load_file, save_file

from radixmesh.mesh.v1.weights_pb2 import Files, Holding, Version

PROMPT = list(range(10, 50))


def retrain(folder, target, seed=1):
    """A copy of a checkpoint in which every unquantized tensor differs."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    for path in target.glob("*.safetensors"):
        tensors = load_file(folder / path.name)
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.itemsize > 1:
                noise = torch.rand(tensor.shape, generator=generator) + 0.5
                tensors[name] = (tensor * noise).to(tensor.dtype)
        path.unlink()
        save_file(tensors, path, {"format": "pt"})
    return target


def hold(engine, folder=None, patches=(), released=()):
    """What a gateway would ask of this engine. Returns the error."""
    holding = engine.info.holding
    version = Version()
    version.CopyFrom(holding.weights)
    if folder:
        version = Version(checkpoint=Files(path=str(folder)), load_format="auto")
    version.patches.extend(Files(path=str(path)) for path in patches)
    if folder or patches:
        version.id = version.name = f"v{holding.serial + 1}"
    if error := engine.keeper.check(version):
        return error
    engine.hold(Holding(serial=holding.serial + 1, weights=version, released=released))
    return holding.error


def send(url, path, body=None):
    data = None if body is None else json.dumps(body, default=str).encode()
    try:
        return urllib.request.urlopen(url + path, data, timeout=60)
    except urllib.error.HTTPError as error:
        return error


def call(url, path, **body):
    with send(url, path, body) as response:
        return json.load(response)


def request(tokens=4, **fields):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True, **fields}


def generate(url, tokens=4, **fields):
    return call(url, "/generate", **request(tokens, **fields))


def last_event(response):
    with response:
        events = [line[6:] for line in response if line.startswith(b"data: {")]
    return json.loads(events[-1])


@torch.inference_mode()
def error_of(model, answer):
    """The largest difference between an answer's logprobs and transformers'."""
    logprobs, ids = zip(
        *(each[:2] for each in answer["meta_info"]["output_token_logprobs"]), strict=True
    )
    states = model.model(torch.tensor([PROMPT + list(ids[:-1])])).last_hidden_state[0]
    expected = model.lm_head(states[len(PROMPT) - 1 :]).log_softmax(-1)[range(len(ids)), ids]
    return (expected - torch.tensor(logprobs)).abs().max().item()
