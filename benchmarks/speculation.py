"""What speculation gains and what it costs, through the mesh.

python -m benchmarks.speculation text
python -m benchmarks.speculation cost benchmarks/shapes/llama-3.1-8b

`text` serves real SmolLM2 with and without it, in turns. `cost` serves random weights: it times a
lone request's steps with four drafts and with none, and W1 to compare with `benchmarks.gpu`.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import median

from benchmarks.gpu import show
from benchmarks.wrong_drafts.sitecustomize import MARK
from radixmesh import Client
from radixmesh.bench import suite
from tests.support.mesh import SMOLLM2, Mesh, python_path

LETTER = """\
Dear Ms Okafor,

Thank you for your order of 14 March. The twelve oak chairs and the long table will leave our \
workshop on Monday, and should reach your shop in Leeds by Wednesday afternoon. The driver will \
call you an hour before he arrives. Please check each piece before you sign for it, and tell us \
within seven days if anything is damaged. The invoice is enclosed, and payment is due by the end \
of April. We hope that your customers will like the new finish as much as we do.

Yours sincerely,
The Riverside Workshop"""

CODE = '''\
def summarize(orders):
    """Return the count, total and largest amount of the paid orders."""
    count, total, largest = 0, 0.0, None
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        total += order["amount"]
        if largest is None or order["amount"] > largest:
            largest = order["amount"]
    return {"count": count, "total": total, "largest": largest}'''

TASKS = {
    "edit": [
        f"{LETTER}\n\nCopy the letter above word for word, but change Monday to Tuesday.",
        f"{LETTER}\n\nRepeat the letter above, with Leeds replaced by York.",
        f"```python\n{CODE}\n```\nRename `total` to `revenue` in this function.",
    ],
    "prose": [
        "Write a story about a lighthouse keeper who finds a message in a bottle.",
        "Why do people enjoy walking in the mountains? Answer in a short essay.",
        "Describe an evening in a harbour town.",
    ],
}


def text(options: argparse.Namespace, flags: list[str]) -> None:
    with (
        Mesh(options.model) as plain,
        Mesh(options.model, "--speculative-algorithm", "NGRAM", *flags) as drafting,
        Client(plain.grpc_address) as without,
        Client(drafting.grpc_address) as client,
    ):
        for each in without, client:
            each.generate("Hello", max_tokens=8)
        for task, prompts in TASKS.items():
            gains, results, same = [], [], 0
            for seed in range(options.repeats):
                seconds = {without: 0.0, client: 0.0}
                for prompt in prompts:
                    for side in (without, client) if seed % 2 else (client, without):
                        began = time.perf_counter()
                        result = side.generate(
                            [{"role": "user", "content": prompt}],
                            max_tokens=160,
                            temperature=0.7 if task == "prose" else 0,
                            seed=seed,
                            cache_salt=str(began),
                        )
                        seconds[side] += (time.perf_counter() - began) / result.usage.output
                        results.append(result)
                    same += results[-1].token_ids == results[-2].token_ids
                gains.append(seconds[without] / seconds[client])
            drafted, accepted, output = (
                sum(getattr(each.usage, name) for each in results)
                for name in ("drafted", "accepted", "output")
            )
            print(
                f"{task}: {median(gains):.3f} as fast ({min(gains):.3f} to {max(gains):.3f}); "
                f"{accepted} of {drafted} drafts right in {output // 2} tokens; "
                f"{same} of {len(results) // 2} outputs equal"
            )


def idle_seconds(mesh: Mesh) -> float:
    return float(mesh.server_info()["internal_states"][0].get("device_idle_seconds", 0))


def cost(options: argparse.Namespace, flags: list[str]) -> None:
    env = python_path(Path(__file__).parent / "wrong_drafts")
    flags = ["--load-format", "dummy", "--speculative-algorithm", "NGRAM", *flags]
    with Mesh(options.model, *flags, env=env) as mesh, Client(mesh.grpc_address) as client:
        steps: dict[int, list[float]] = {0: [], MARK: []}
        for seed in range(options.repeats):
            prompt = random.Random(seed).choices(range(10_000), k=127)
            for first, times in steps.items():
                before = idle_seconds(mesh)
                result = client.generate(
                    [first, *prompt], max_tokens=256, temperature=1, seed=seed, ignore_eos=True
                )
                times.append(1e3 * result.timings.decode_seconds / (255 - result.usage.accepted))
                print(
                    f"{result.usage.drafted / 255:.2f} drafts a step: {times[-1]:.3f} ms, of which "
                    f"{1e3 * (idle_seconds(mesh) - before) / 255:.3f} pass before its launch"
                )
        print(f"four drafts cost {median(steps[MARK]) / median(steps[0]):.3f} plain steps")
        suite.run(mesh.url, options.workloads, repeats=options.repeats, on_result=show)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["text", "cost"])
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="*", default=["W1"])
    options, flags = parser.parse_known_args()
    {"text": text, "cost": cost}[options.part](options, flags)


if __name__ == "__main__":
    main()
