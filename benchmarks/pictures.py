"""A burst of questions about pictures, against transformers' batched `generate`.

python -m benchmarks.pictures benchmarks/shapes/qwen2.5-vl-7b [server flags]

Both have the same random weights. The server's time runs from sending the JPEG files to the last
token, and no picture comes twice. transformers gets its pixels ready on the device. Logprobs are
checked as in logprobs.py, and both a wrong RoPE base and a wrong picture must fail that check.
"""

import argparse
import copy
import io
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from radixmesh.client import Client, Media, Request, Result
from radixmesh.services.worker.weights import RandomWeights
from tests.support.mesh import Mesh

_CHECKED = 4


class Question(NamedTuple):
    ids: list[int]
    jpeg: bytes


def draw(config: Any, seed: int, count: int, side: int) -> list[Question]:
    """Each has 16 tokens of text on either side of its picture."""
    random, questions = np.random.default_rng(seed), []
    pads = [config.image_token_id] * (side // 28) ** 2
    place = [config.vision_start_token_id, *pads, config.vision_end_token_id]
    for before, after in random.integers(0, 10_000, (count, 2, 16)).tolist():
        coarse = Image.fromarray(random.integers(0, 256, (side // 8, side // 8, 3), np.uint8))
        coarse.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=90)
        questions.append(Question(before + place + after, file.getvalue()))
    return questions


def timed(name: str, run: Callable[[Any], object], batches: list[Any]) -> float:
    seconds = []
    for batch in batches:
        began = time.perf_counter()
        run(batch)
        seconds.append(time.perf_counter() - began)
        print(f"{name}: {seconds[-1]:.3f} s", flush=True)
    return statistics.median(seconds)


def ask(client: Client, questions: list[Question], tokens: int, **options: Any) -> list[Result]:
    requests = [Request(each.ids, media=Media(each.jpeg)) for each in questions]
    options |= {"max_tokens": tokens, "ignore_eos": True}
    results = client.generate_batch(requests, **{"temperature": 0} | options)
    assert all(len(result.token_ids) == tokens for result in results)
    return results


class Theirs:
    def __init__(self, config: Any, device: torch.device) -> None:
        with torch.device("meta"):
            self.model: Any = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
        weights, self._config, self._device = (
            RandomWeights(0, device, torch.bfloat16),
            config,
            device,
        )
        tensors = {
            name: weights.take(name.replace("language_model.", ""), *each.shape)
            for name, each in self.model.named_parameters()
        }
        self.model.load_state_dict(tensors, assign=True)
        tower = self.model.model.visual
        rope = "rotary_emb" if hasattr(tower, "rotary_emb") else "rotary_pos_emb"  # As in 5.17.
        setattr(tower, rope, type(getattr(tower, rope))(config.vision_config).to(device))
        self.set_rope_base(1)

    def set_rope_base(self, factor: float) -> None:
        text, config = self.model.model.language_model, copy.deepcopy(self._config.text_config)
        config.rope_parameters["rope_theta"] *= factor
        text.rotary_emb = type(text.rotary_emb)(config).to(self._device)

    def inputs(self, questions: list[Question]) -> dict[str, torch.Tensor]:
        pictures = [Image.open(io.BytesIO(each.jpeg)) for each in questions]
        inputs = dict(transformers.Qwen2VLImageProcessorPil()(pictures, return_tensors="pt"))
        ids = inputs["input_ids"] = torch.tensor([each.ids for each in questions])
        inputs["mm_token_type_ids"] = (ids == self._config.image_token_id).int()
        inputs["attention_mask"] = torch.ones_like(ids)
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}

    def generate(self, inputs: dict[str, torch.Tensor], tokens: int) -> None:
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        ids = self.model.generate(**inputs, **options).cpu()
        assert ids.shape[1] == inputs["input_ids"].shape[1] + tokens

    def logprobs(self, questions: list[Question], named: torch.Tensor) -> torch.Tensor:
        """`named` is [questions, positions, tokens], with each position's sample first."""
        outputs = zip(questions, named[:, :-1, 0].tolist(), strict=True)
        inputs = self.inputs([Question(each.ids + output, each.jpeg) for each, output in outputs])
        logits = self.model(**inputs, logits_to_keep=named.shape[1], use_cache=False).logits
        return logits.float().log_softmax(-1).gather(2, named.to(self._device)).cpu()  # type: ignore[no-any-return]


def compare(theirs: Theirs, questions: list[Question], results: list[Result]) -> dict[str, float]:
    """Root-mean-square errors against float32, each for the request where it is worst."""
    rows = [[[one, *one.top] for one in result.logprobs] for result in results]
    named = torch.tensor([[[one.id for one in row] for row in each] for each in rows])
    found = {
        "ours": torch.tensor([[[one.logprob for one in row] for row in each] for each in rows])
    }
    found["bfloat16"] = theirs.logprobs(questions, named)
    swapped = [each._replace(jpeg=questions[at - 1].jpeg) for at, each in enumerate(questions)]
    found["wrong_picture"] = theirs.logprobs(swapped, named)
    theirs.set_rope_base(0.5)
    found["wrong_rope_base"] = theirs.logprobs(questions, named)
    theirs.set_rope_base(1)
    theirs.model.float()
    exact = theirs.logprobs(questions, named)
    return {
        name: (each - exact).square().mean((1, 2)).sqrt().max().item()
        for name, each in found.items()
    }


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a Qwen2.5-VL's config.json")
    for name, default in {"requests": 64, "side": 448, "tokens": 128, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, flags = parser.parse_known_args()
    tokens, report = options.tokens, {}
    with Mesh(options.shape, "--load-format", "dummy", *flags, wait=False) as mesh:
        config = transformers.Qwen2_5_VLConfig.from_pretrained(options.shape)
        warming, checked, *batches = (
            draw(config, seed, options.requests, options.side)
            for seed in range(2 + options.repeats)
        )
        mesh.wait_until_ready()
        try:
            with Client(mesh.grpc_address) as client:
                timed("ours, warming up", lambda batch: ask(client, batch, 2), [warming])
                report["ours"] = timed("ours", lambda batch: ask(client, batch, tokens), batches)
                results = ask(client, checked, tokens, temperature=0.6, top_logprobs=5)
        finally:
            print(mesh.log(), file=sys.stderr)
    theirs = Theirs(config, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    inputs = [theirs.inputs(batch) for batch in batches]
    timed("transformers, warming up", lambda batch: theirs.generate(batch, 2), inputs[:1])
    report["transformers"] = timed("transformers", lambda one: theirs.generate(one, tokens), inputs)
    report["ratio"] = report["transformers"] / report["ours"]
    print(json.dumps(report), flush=True)
    some = slice(None, None, max(options.requests // _CHECKED, 1))
    errors = compare(theirs, checked[some], results[some])
    faults = min(errors["wrong_picture"], errors["wrong_rope_base"])
    passed = errors["ours"] <= 2 * errors["bfloat16"] < faults
    print(json.dumps(errors | {"passed": passed}))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
