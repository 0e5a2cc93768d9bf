"""The student copy, and the list of downloads."""

import nbformat
import pytest

from miralib import MiraError, classroom, cli
from miralib.codec import resnet
from miralib.experiments.paper import NAMES, define
from miralib.experiments.plan import outline
from miralib.files import bundled
from miralib.intentions.pilot import PilotConfig
from miralib.loading import load
from miralib.metrics.networks import RESNET
from miralib.metrics.vlm import SMOLVLM
from miralib.reward.surprise import VJEPA2


def test_a_handout_has_every_exercise_and_no_solution(tmp_path):
    cli.main(["handout", str(tmp_path / "für Studierende")])
    paths = sorted((tmp_path / "für Studierende").glob("*.ipynb"))
    assert len(paths) == len(list(bundled("notebooks").glob("[0-9]*.py")))
    for path in paths:
        text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
        assert text.count(".check\n") >= 2 and "solved_" not in text and ".solution" not in text
    whole = [path.read_bytes() for path in paths]
    paths[-1].unlink()  # as if the command had been killed
    assert [path.read_bytes() for path in classroom.handout(paths[0].parent)] == whole
    paths[-1].write_text("a student's work")
    paths[0].unlink()
    with pytest.raises(MiraError, match="exists already"):
        classroom.handout(paths[0].parent)
    assert paths[-1].read_text() == "a student's work" and not paths[0].exists()


def test_fetch_covers_every_network_that_is_used():
    model = load()
    assert {model.codec.cfg.extractor, resnet.NAME, RESNET, PilotConfig.encoder} == {
        *classroom.CHAPTERS
    }
    used = {SMOLVLM, VJEPA2}
    for experiment in map(define, NAMES):
        used |= {score.judge for score in experiment.measure.scores.values() if score.judge}
        planned = outline(experiment, model, 0).values()
        used |= {job.recipe.codec.extractor for job, *_ in planned if job.recipe}
    assert used <= {*classroom.CHAPTERS, *classroom.RERUNS}
