"""An evaluation as a Markdown table."""

from typing import Any

ROWS = {
    "codec_psnr": "Codec PSNR (dB)",
    "psnr_model": "PSNR at 0.5 s (dB)",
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
    """Means over matches with 95% intervals, and a line that names the machine."""
    rows = [
        (label, f"{score['mean']:.2f} ± {score['margin']:.2f}", f"{score['n']} matches")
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
    lines = ["| Measure | Value | Over |", "|---|---|---|", *(f"| {' | '.join(r)} |" for r in rows)]
    machine = ", ".join(f"{name} {value}" for name, value in result["machine"].items())
    return "\n".join([*lines, "", f"Measured with: {machine}."])
