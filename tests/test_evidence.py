import numpy as np
import pytest

from miralib.experiments.evidence import Estimate, estimate


@pytest.mark.parametrize("count", [2, 4, 9, 64])
def test_an_interval_holds_the_true_mean_19_times_in_20(count):
    found = map(estimate, np.random.default_rng(0).normal(size=(2000, count)))
    assert np.mean([abs(e.mean) < e.margin for e in found]) == pytest.approx(0.95, abs=0.015)


def test_only_the_mean_has_a_sign():
    assert f"{Estimate(1.8, 1.1, 4):+.1f}" == "+1.8 ± 1.1"


def test_a_verdict_needs_the_whole_interval():
    verdicts = [Estimate(mean, 1, 4).judge(above=0) for mean in (2, 0.5, -2)]
    assert verdicts == ["agrees", "can't tell at this scale", "disagrees"]
