"""The preference study. Every vote here is made by the test, in a folder of its own."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import tiny
from scipy import stats

from miralib.data.video import read_video
from miralib.errors import MiraError
from miralib.metrics.clips import CONTEXT, TEST_SEED, reconstruct, unseen_clip
from miralib.study import PROTOCOLS, Ballot, Scene, Study, create, elo, film, simulate, win_rates
from miralib.study.votes import Vote, append

SHADES = {"darkarm": 40, "midarm": 120, "lightarm": 200}
TRUTH = {"a": 100.0, "b": 0.0, "c": -100.0}


def flat(shade, frames=4):
    return np.full((frames, 16, 24, 3), shade, np.uint8)


def scenes(count=2):
    arms = {name: flat(shade) for name, shade in SHADES.items()}
    return [Scene(flat(250 + n), arms, np.eye(4, 9, dtype=bool)) for n in range(count)]


@pytest.fixture
def study(tmp_path):
    return create(tmp_path / "study", "quality", scenes())


@pytest.fixture
def file(study):
    return study.folder / "votes.jsonl"


def vote(study, rater="ann", number=0, choice="left", time="2026-01-01"):
    choices = dict.fromkeys(study.protocol.criteria, choice)
    shown = study.order(rater)[number]._asdict()
    return Vote(study=study.id, rater=rater, choices=choices, time=time, **shown)


def cast(study, file, count, rater="ann"):
    votes = [vote(study, rater, number) for number in range(count)]
    for each in votes:
        append(file, each)
    return votes


class Page:
    """Stands in for the browser."""

    def __init__(self, study, rater):
        self.ballot, self.rater, self.heard = Ballot(study), rater, []
        self.ballot.send = lambda message, buffers: self.heard.append((message, buffers))
        self.criteria = study.protocol.criteria
        self.say(type="start")

    def say(self, **message):
        self.ballot._receive(None, {"page": "p", "rater": self.rater, **message}, [])
        self.now, self.buffers = self.heard[-1]

    def vote(self, choice="left"):
        choices = dict.fromkeys(self.criteria, choice)
        self.say(type="vote", number=self.now["number"], choices=choices)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_votes_go_to_the_arm_on_the_screen_and_no_message_names_it(protocol, tmp_path):
    study = create(tmp_path / "study", protocol, scenes(1))
    page = Page(study, "ann")
    while page.now["type"] == "comparison":
        (tmp_path / "seen.mp4").write_bytes(page.buffers[0])
        _, left, right = np.array_split(read_video(tmp_path / "seen.mp4"), 3, axis=2)
        page.vote("left" if left.mean() > right.mean() else "right")
    assert page.now == {"type": "finished", "done": 3, "total": 3, "page": "p"}
    for criterion in PROTOCOLS[protocol].criteria:
        assert list(elo(study.votes(), criterion)) == ["lightarm", "midarm", "darkarm"]
    told = repr([page.heard, page.ballot.get_state(), page.ballot, study])
    assert not any(word in told for word in [*SHADES, *study.plan.scenes[0].arms.values()])
    # All that differs between comparisons, the video aside, is how far the rater has come.
    rest = [m | {"number": 0, "done": 0} for m, _ in page.heard[:-1]]
    assert rest[0] == rest[1] == rest[2] and rest[0]["keys"] == ("W", "A", "S", "D")


def test_sides_and_order_are_random_and_differ_between_raters(study):
    orders = [study.order(f"rater {n}") for n in range(300)]
    assert all(len({(s, frozenset(pair)) for s, *pair in order}) == 6 for order in orders)
    for place in (0, 5):
        assert np.mean([o[place].left < o[place].right for o in orders]) == pytest.approx(0.5, 0.2)
    assert len({order[0] for order in orders}) == 12


def test_a_rater_goes_on_where_they_stopped(study):
    first = Page(study, "Zoë  B")
    first.vote()
    again = Page(Study(study.folder), " zoe\u0308 b")
    assert again.now == first.now and again.now["done"] == 1 and again.buffers == first.buffers
    assert Page(study, "bo").now["done"] == 0


def test_a_bad_message_is_explained_and_stores_nothing(study, file):
    page, full = Page(study, " "), dict.fromkeys(study.protocol.criteria, "left")
    assert "name" in page.now["text"]
    page.rater = "ann"
    for number, choices in [(0, {"accuracy": "left"}), (6, full), (0, dict.fromkeys(full, "up"))]:
        page.say(type="vote", number=number, choices=choices)
        assert page.now["type"] == "error"
    assert not file.exists()


def test_a_vote_that_cannot_be_stored_is_not_taken_as_cast(study, file):
    page = Page(study, "ann")
    file.mkdir()
    page.vote()
    assert page.now["type"] == "error" and "votes.jsonl" in page.now["text"]


@pytest.mark.filterwarnings("error")
def test_raters_at_once_lose_nothing(study, file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: cast(study, file, 6, f"rater {n}"), range(8)))
    assert len(study.votes()) == len(file.read_text().splitlines()) == 48


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_line_torn_anywhere_costs_only_itself(encoding, study, file):
    first, _ = cast(study, file, 2)
    whole, later = file.read_text().encode(encoding), vote(study, number=2)
    for end in range(len(whole) // 2 + 3, len(whole) - 4, 13):
        file.write_bytes(whole[:end])
        append(file, later)
        with pytest.warns(UserWarning, match="line 2"):
            assert study.votes() == [first, later]
        assert file.read_bytes().startswith(whole[:end])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\n\n").encode("cp1252"),
        lambda text: "".join(
            json.dumps(json.loads(line), indent=2, sort_keys=True) for line in text.splitlines()
        ).encode(),
    ],
)
def test_a_file_that_an_editor_saved_reads_the_same_and_takes_more(save, study, file):
    votes = cast(study, file, 2, 'zoë "{x}" 李')
    (file.parent / "saved").write_bytes(save(file.read_text()))
    os.replace(file.parent / "saved", file)
    assert study.votes() == votes
    more = cast(study, file, 1, "bo")
    assert study.votes() == votes + more


@pytest.mark.filterwarnings("error")
def test_merged_files_count_each_vote_once(study, file, tmp_path):
    ann, bo = cast(study, file, 3), cast(study, tmp_path / "bo.jsonl", 2, "bo")
    assert study.votes(tmp_path / "bo.jsonl", file) == ann + bo
    joined = file.read_bytes().rstrip() + (tmp_path / "bo.jsonl").read_text().encode("utf-8-sig")
    (study.folder / "all of them.jsonl").write_bytes(joined)
    assert len(study.votes()) == 5
    with pytest.raises(MiraError, match="nowhere"):
        study.votes(tmp_path / "nowhere.jsonl")


def test_what_is_not_counted_is_named(study, file):
    second = vote(study, choice="right", time="2026-01-02")
    for each in (second, vote(study), replace(vote(study, "bo"), study="another")):
        append(file, each)
    with pytest.warns(UserWarning) as notes:
        assert study.votes() == [second]
    assert "1 votes" in str(notes[0].message) and "['ann']" in str(notes[1].message)
    file.write_text('{"format_version": 2}')
    with pytest.raises(MiraError, match="upgrade"):
        study.votes()


def test_votes_that_another_tool_has_saved_count_as_they_were_cast(study, file, recwarn):
    first = vote(study, time="2026-01-01T12:00:00+00:00")
    later = vote(study, choice="right", time="2026-01-01T08:30:00-04:00")
    append(file, first)
    copy = asdict(first) | {"format_version": 1.0, "time": "2026-01-01 13:00+01:00", "note": "ok"}
    (study.folder / "export.jsonl").write_text(json.dumps([copy, copy], indent=1))
    assert [each.choices for each in study.votes()] == [first.choices] and not recwarn
    append(file, later)
    assert study.votes(quiet=True) == [later]


def test_simulated_votes_never_join_real_ones(study, file):
    real = vote(study)
    with pytest.raises(MiraError, match="simulated"):
        append(file, replace(real, simulated=True))
    for count in (elo, win_rates):
        with pytest.raises(MiraError, match="Simulated"):
            count([real, *simulate(TRUTH, 1, 1, criterion="accuracy")], "accuracy")
    append(file, real)
    file.write_text(file.read_text().replace('"simulated": false', '"simulated": true'))
    with pytest.warns(UserWarning, match="simulated"):
        assert study.votes() == []


def test_a_study_is_never_overwritten_and_bad_scenes_are_refused(study, tmp_path):
    with pytest.raises(MiraError, match="holds a study"):
        create(study.folder, "quality", scenes())
    good = scenes()[0]
    for bad, word in [
        (good._replace(arms={"a": flat(0)}), "two or more"),
        (good._replace(arms={"a": flat(0), "b": flat(0, 5)}), "one shape"),
        (good._replace(keys=np.zeros((3, 9))), "keys"),
    ]:
        with pytest.raises(MiraError, match=word):
            create(tmp_path / "new", "quality", [bad])
    with pytest.raises(MiraError, match="no study"):
        Study(tmp_path / "new")


def test_each_protocol_shows_its_reference_and_gives_its_keys(dino, seeded):
    four, one = tiny.model(dino, steps=1), tiny.model(dino, {"players": 1}, steps=1)
    own, other = (unseen_clip(TEST_SEED + n, CONTEXT + 4, tiny.SIZE) for n in (0, 1))
    made = {p: next(film({"four": four, "one": one}, p, 1, 0.2)) for p in PROTOCOLS}
    assert np.array_equal(made["quality"].reference, own.frames[0, CONTEXT:])
    assert np.array_equal(made["plausibility"].reference, own.frames[0, CONTEXT - 4 : CONTEXT])
    hybrid = made["adherence"]
    assert np.array_equal(hybrid.reference, other.frames[0, CONTEXT:])
    assert np.array_equal(hybrid.keys, other.keys[0, CONTEXT - 1 : -1])
    assert np.array_equal(hybrid.arms["context"], reconstruct(four, own.frames[:1])[0, CONTEXT:])
    stream = four.stream(own.frames[:, :CONTEXT], own.keys[:, :CONTEXT], 0)
    first = stream.step(other.keys[:, CONTEXT - 1 : CONTEXT + 1])[0]
    assert np.array_equal(hybrid.arms["four"][:2], first)
    assert not np.array_equal(hybrid.arms["four"], made["quality"].arms["four"])
    assert hybrid.arms["one"].shape == hybrid.reference.shape


def duel(wins, neutral, losses):
    """Independent votes, half of them with the arm "a" on the right."""
    (blank,) = simulate({"a": 0, "b": 0}, 1, 1)
    words = [("left", "right")] * wins + [("neutral",) * 2] * neutral + [("right", "left")] * losses
    return [
        replace(blank, scene=n, left="ab"[n % 2], right="ba"[n % 2], choices={"x": word[n % 2]})
        for n, word in enumerate(words)
    ]


def test_win_rates_agree_with_wilsons_interval():
    rates = win_rates(duel(60, 20, 20), "x")
    assert rates["a", "b"][:3] == (60, 20, 20) and rates["b", "a"].rate.value == 0.25
    assert rates["a", "b"].score.value == pytest.approx(0.7)
    wilson = stats.binomtest(60, 80).proportion_ci(method="wilson")
    assert rates["a", "b"].rate == pytest.approx((0.75, *wilson), abs=0.002)
    assert math.isnan(win_rates(duel(0, 3, 0), "x")["a", "b"].rate.value)


def test_elo_agrees_with_the_posterior_on_a_grid():
    gaps = np.linspace(-1000, 1000, 20001)
    chance = 1 / (1 + 10 ** (-gaps / 400))
    posterior = stats.norm.pdf(gaps, 0, 400 * 2**0.5) * chance**70 * (1 - chance) ** 30
    low, high = np.interp([0.025, 0.975], posterior.cumsum() / posterior.sum(), gaps)
    found = elo(duel(60, 20, 20), "x", anchor="b")
    assert found["a"].value == pytest.approx(gaps[posterior.argmax()], abs=0.1)
    assert found["a"][1:] == pytest.approx((low, high), abs=4) and found["b"] == (0, 0, 0)


def test_a_clean_sweep_is_finite_and_uncertain():
    votes = duel(3, 0, 0)
    assert elo(votes, "x", "b")["a"].low < 0 < elo(votes, "x", "b")["a"].value < 500
    assert win_rates(votes, "x")["a", "b"].rate.low < 0.5


def test_elo_finds_known_strengths():
    found = elo(simulate(TRUTH, 10, 100), "overall")
    assert {arm: r.value for arm, r in found.items()} == pytest.approx(TRUTH, abs=15)


@pytest.mark.parametrize("spread", [{}, {"luck": 200}, {"taste": 150}])
def test_intervals_hold_the_truth_though_scenes_or_raters_differ(spread):
    held = []
    for seed in range(100):
        votes = simulate({"a": 0, "b": 0}, 8, 12, seed=seed, **spread)
        rating, rate = elo(votes, "overall")["a"], win_rates(votes, "overall")["a", "b"].rate
        held.append((rating.low < 0 < rating.high, rate.low < 0.5 < rate.high))
    assert np.mean(held, 0).min() >= 0.89


def test_a_wrong_name_or_no_votes_is_explained():
    votes = duel(1, 1, 1)
    for call, word in [
        ((votes, "y"), "criterion"),
        ((votes, "x", "c"), "'c'"),
        (([], "x"), "no v"),
    ]:
        with pytest.raises(MiraError, match=word):
            elo(*call)
