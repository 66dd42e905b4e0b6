"""Results as text for a terminal."""

from typing import Any

LATENCIES = {
    "first_token_ms": "first token",
    "inter_token_ms": "inter-token",
    "request_ms": "whole request",
}

_SUITE_ROW = "{:<12} {:<9} {:>10} {:<15} {:>7} {:>8} {:>6} {:>8} {:>8} {:>8} {:>8}"
SUITE_HEADER = _SUITE_ROW.format(
    *("workload", "transport", "median", "", "spread", "seconds", "steps"),
    *("busy s", "idle s", "sched s", "client s"),
)


def suite_row(result: dict[str, Any]) -> str:
    start = f"{result['workload']:<12} {result['transport']:<9}"
    if "error" in result:
        return f"{start} failed: {result['error']}"
    figure = result["figure"]
    if "overhead_ms" in result:
        return (
            f"{start} {figure:>10.3f} ms at the client, {result['device_ms']:.3f} on the device, "
            f"{result['overhead_ms']:.3f} elsewhere"
        )
    figures = [run["figure"] for run in result["runs"]]
    clocks = "device_busy_seconds", "device_idle_seconds", "scheduler_seconds", "client_cpu_seconds"
    return _SUITE_ROW.format(
        result["workload"],
        result["transport"],
        f"{figure:.3f}" if figure < 1000 else f"{figure:,.0f}",
        result["unit"],
        f"{(max(figures) - min(figures)) / figure:.1%}",
        f"{result['seconds']:.3f}",
        result["steps"],
        *(f"{result[name]:.3f}" for name in clocks),
    )


def load_table(summary: dict[str, Any]) -> str:
    lines = [
        f"{summary['completed']} requests completed and {summary['failed']} failed "
        f"in {summary['seconds']:.2f} s",
        *(f"  {count} times: {error}" for error, count in summary["errors"].items()),
        "",
        f"{'requests/s':<16}{summary['requests_per_second']:>10,.2f}",
        f"{'prompt tokens/s':<16}{summary['prompt_tokens_per_second']:>10,.1f}",
        f"{'output tokens/s':<16}{summary['output_tokens_per_second']:>10,.1f}",
    ]
    if columns := summary["request_ms"]:
        lines += ["", f"{'ms':<16}" + "".join(f"{name:>10}" for name in columns)]
    for name, label in LATENCIES.items():
        if spread := summary[name]:
            lines.append(f"{label:<16}" + "".join(f"{value:>10,.2f}" for value in spread.values()))
    return "\n".join(lines)
