"""A load's latencies as a picture. Needs matplotlib, the `chart` extra."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from radixmesh.bench.load import Outcome
from radixmesh.bench.tables import LATENCIES


def draw(outcome: Outcome, path: Path) -> None:
    summary = outcome.summary()
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(
        f"{outcome.load.model}: {summary['output_tokens_per_second']:,.0f} output tokens/s, "
        f"{summary['requests_per_second']:,.2f} requests/s, {summary['failed']} failed",
        parse_math=False,
    )
    ranks = np.linspace(0, 100, 201)
    for column, (name, values) in enumerate(outcome.latencies_ms().items(), 1):
        axes = figure.add_subplot(1, len(LATENCIES), column)
        axes.set(title=LATENCIES[name], xlabel="percentile", ylabel="ms")
        axes.grid(alpha=0.3)
        if values:
            axes.plot(ranks, np.percentile(values, ranks))
            for rank in 50, 99:
                value = summary[name][f"p{rank}"]
                axes.plot(rank, value, "o", label=f"p{rank}: {value:,.2f} ms")
            axes.legend()
        axes.set_ylim(bottom=0)
    figure.savefig(path)
