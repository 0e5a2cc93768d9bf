"""What a chapter shows and says of an ablation of codecs alone."""

from miralib.experiments import Result, report
from miralib.experiments.paper.reconstruction import Reconstruction

COPYING = list(Reconstruction.scores)


def reading_of_copies(result: Result) -> str:
    """In words, a result whose one claim is that an arm copies more sharply than another."""
    (sharper,) = result.findings
    (winner, _, _), (loser, _, _) = sharper.terms
    kept = result.means("codec_ball")
    return (
        f"The claim compares the arms on the same matches. There the lead of `{winner}` is "
        f"{report.figure(sharper.found)} dB, where a win needs {sharper.above:g}, so the verdict "
        f"is **{result.judge(sharper)}**. It keeps the ball in {kept[winner]:.0%} of its copies, "
        f"and `{loser}` in {kept[loser]:.0%}."
    )
