"""An evaluation as Markdown tables."""

from typing import Any

from miralib.markdown import markdown_table

ROWS = {
    "codec_psnr": "Codec PSNR (dB)",
    "psnr_model": "PSNR at {horizon:g} s (dB)",
    "psnr_frozen": "... of the last frame, frozen",
    "psnr_wrong_keys": "... with another clip's keys",
    "gain_over_frozen": "Gain over the frozen frame (dB)",
    "gain_over_wrong_keys": "Gain over another clip's keys (dB)",
    "motion_late": "Motion at the end of a long rollout (levels a frame)",
    "motion_real": "... in real play",
    "detail_late": "Detail at the end of a long rollout (levels a pixel)",
    "detail_real": "... in real play",
}


def table(result: dict[str, Any]) -> str:
    """Means over matches with 95% intervals, and a line that names the machine.

    A report card has its targets first, and then a table for each instrument.
    """
    parts = [_basics(result)] if "scores" in result else []
    if card := result.get("card"):
        title = f"# The {'full' if card['full'] else 'quick'} card"
        if "data" in result:
            parts = [f"{title}, on recorded matches", _source(result["data"])]
        else:
            parts = [title, _targets(card["targets"])]
        if "reader_targets" in card:
            title = "## The lower targets, for a model that has trained for 15 minutes"
            parts += [title, _targets(card["reader_targets"])]
        for name, section in card["sections"].items():
            rows = [(r["measure"], _value(r), _beside(r), r["over"]) for r in section["rows"]]
            parts.append(f"## {name.capitalize()}")
            if name == "basics" and rows:
                parts.append(_basics(result))
            elif rows:
                parts.append(markdown_table(("Measure", "Value", "Baselines", "Over"), rows))
            parts += filter(None, [section["note"]])
    machine = ", ".join(f"{name} {value}" for name, value in result["machine"].items())
    return "\n\n".join([*parts, f"Measured with: {machine}."])


def _targets(rows: list[dict[str, Any]]) -> str:
    cells = [
        (row["measure"], _value(row), row["target"], row["verdict"], _beside(row), row["over"])
        for row in rows
    ]
    return markdown_table(("Measure", "Value", "Target", "Verdict", "Baselines", "Over"), cells)


def _source(data: dict[str, Any]) -> str:
    unseen = (
        "which the model has not learned from"
        if data["known_unseen"]
        else "which are taken to be unseen, since the model does not list what it learned from"
    )
    return (
        f"The stretches are cut from {data['matches']} of the matches in {data['path']}, {unseen}. "
        "Intervals are over stretches, so with few matches they understate how matches differ. "
        "The other sections and the targets need the arena's simulator."
    )


def _basics(result: dict[str, Any]) -> str:
    data = result.get("data")
    horizon, unit = (data["horizon_seconds"], "stretches") if data else (0.5, "matches")
    rows = [
        (
            label.format(horizon=horizon),
            f"{score['mean']:.2f} ± {score['margin']:.2f}",
            f"{score['n']} {unit}",
        )
        for name, label in ROWS.items()
        if (score := result["scores"].get(name))
    ]
    if frames := result["codec_ball"]["frames"]:
        share = result["codec_ball"]["kept"] / frames
        rows.insert(
            1, ("Codec keeps a ball of 6 pixels or more", f"{share:.1%}", f"{frames} frames")
        )
    if result["fps"]:
        rows.append(("Frames a second, all views decoded", str(result["fps"]), "the long rollouts"))
    return markdown_table(("Measure", "Value", "Over"), rows)


def number(value: float, percent: bool = False) -> str:
    """Three figures, or all that come before the point."""
    if percent:
        return f"{value:.0%}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def figure(score: dict[str, float] | None, percent: bool = False) -> str:
    """A value with its 95% interval, if it has one."""
    if score is None:
        return "none"
    mean = number(score["mean"], percent)
    if "low" in score:
        return f"{mean} ({number(score['low'], percent)} to {number(score['high'], percent)})"
    return f"{mean} ± {number(score['margin'], percent)}" if score.get("margin") else mean


def _value(row: dict[str, Any]) -> str:
    return figure(row["score"], row["percent"])


def _beside(row: dict[str, Any]) -> str:
    return "; ".join(
        f"{name} {number(score['mean'], row['percent']) if score else 'none'}"
        for name, score in row["baselines"].items()
    )
