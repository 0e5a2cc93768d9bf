"""A benchmark as Markdown tables."""

from typing import Any

from miralib.markdown import markdown_table

SECONDS = {
    "warm_up": "Warm-up: priming and the first step",
    "first_frame": "From `import` to the first frame",
    "first_frame_ever": "... with nothing compiled yet",
}
MEMORY = {"stream": "Peak memory while streaming", "all": "... in the whole benchmark"}


def tables(result: dict[str, Any]) -> str:
    ms, world, training = result["ms"], result["world_ms"], result["training"]
    seconds = result["seconds"]
    rows = [
        ("One step, median", f"{ms['step']:.1f} ms"),
        ("... world model, decoder, JPEG", "{world:.1f}, {decode:.1f}, {jpeg:.1f} ms".format(**ms)),
        ("... 99th percentile", f"{ms['p99']:.1f} ms"),
        ("Frames a second", result["fps"]),
        ("Matrix-product peak", f"{result['matmul_peak_gflops']:.0f} GFLOP/s"),
        ("... the stream's share of it", f"{result['share_of_peak']:.0%}"),
        *((label, f"{seconds[name]:.1f} s") for name, label in SECONDS.items() if name in seconds),
        *((MEMORY[name], f"{size / 1e9:.2f} GB") for name, size in result["peak_memory"].items()),
    ]
    parts = [
        markdown_table(["Streaming", "Result"], rows),
        markdown_table(
            ["World model", "ms a latent", "Times ours"],
            ((name, f"{t:.1f}", f"{t / world['ours']:.2f}") for name, t in world.items()),
        ),
    ]
    if training:
        shares = {name: f"{share:.0%}" for name, share in training["share_of_peak"].items()}
        rates = training["tokens_per_second"].items()
        parts += [
            markdown_table(
                ["Training", "Tokens a second", "Share of the peak"],
                ((name, f"{rate:,}", shares.get(name, "")) for name, rate in rates),
            ),
            f"An update has {training['tokens_per_update']:,} tokens, and loading them takes "
            f"{training['share_loading']:.1%} of it.",
        ]
    if small := result["small_training"]:
        parts.append(
            f"A small model (width 128, 4 layers, {small['tokens_per_update']} tokens, Muon) takes "
            f"{small['ms']:.1f} ms an update on one thread. That is {small['share_of_peak']:.0%} "
            f"of that thread's peak, {small['matmul_peak_gflops']:.0f} GFLOP/s."
        )
    if "not_timed" in result:
        parts.append(f"Not timed. {result['not_timed']}")
    if result["growth"]:
        changes = (
            (
                f"{row['what']} {row['value']}",
                *(f"{row[n]:.2f}" for n in ("world", "decode", "step")),
            )
            for row in result["growth"]
        )
        parts.append(
            markdown_table(["Times the cost, with", "World model", "Decoder", "Step"], changes)
        )
    shape, machine = (
        ", ".join(f"{name} {value}" for name, value in result[part].items())
        for part in ("shape", "machine")
    )
    return "\n\n".join(
        [*parts, f"Shape: {shape}; {result['weights']} weights.\nMeasured with: {machine}."]
    )
