import random
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from tests.api.clients import fetch, stats
from tests.support.mesh import Mesh
from tests.support.pace import THOROUGH

STORIES = [
    "The lighthouse keeper kept a list of every ship that passed the cape, and on quiet evenings "
    "he read it aloud to the cat. One night in March, a ship passed that was not on any list, and",
    "To bake a simple loaf you need flour, water, salt and yeast. Mix them in a wide bowl, cover "
    "it with a cloth, and leave it in a warm place until the dough has doubled. After that,",
]


def test_smollm2_matches_transformers_under_sharing_chunking_and_preemption(smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    rng = random.Random(0)
    prompts = [
        [*tokenizer.encode(STORIES[index % 2])[: rng.randint(17, 44)], rng.randrange(300, 3000)]
        for index in range(20 if THOROUGH else 10)
    ]
    # Answers far outgrow the room that admission leaves, whatever the order of arrival.
    sampling = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
    options = {"sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 3}
    flags = ["--device=cpu", "--dtype=float32", "--chunked-prefill-size=13", "--page-size=4"]
    room = f"--max-total-tokens={15 * len(prompts)}"
    with Mesh(smollm2, *flags, room) as mesh, ThreadPoolExecutor(20) as threads:
        bodies = [{"input_ids": prompt, **options} for prompt in prompts]
        answers = list(threads.map(lambda body: fetch(mesh, "/generate", body), bodies))
        totals = stats(mesh)
    assert totals["preemptions"] > 0
    assert totals["cached_tokens"] > 8 * len(prompts)

    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.inference_mode():
            ids = torch.tensor([prompt + answer["output_ids"][:-1]])
            expected = model(ids, logits_to_keep=40).logits[0].log_softmax(-1).topk(3)
        assert answer["output_ids"] == expected.indices[:, 0].tolist()
        top = [[entry[0] for entry in row] for row in answer["meta_info"]["output_top_logprobs"]]
        torch.testing.assert_close(torch.tensor(top), expected.values, atol=5e-4, rtol=0)
