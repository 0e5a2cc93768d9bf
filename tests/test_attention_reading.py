"""Attention read at named points, and the measure of attention across views."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from miralib.book import attention_map
from miralib.book.attention_map import AttentionMap
from miralib.data import Clip
from miralib.errors import MiraError
from miralib.kernels.plain import merge_heads, split_heads, with_registers
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL
from miralib.metrics import attention
from miralib.metrics.activations import encode, last_noised, plain, velocity
from miralib.metrics.attention import Looks, cross_view, read_attention, same_object, watch
from miralib.metrics.clips import unseen_clip

pytestmark = pytest.mark.usefixtures("seeded")
TOKENS = (4, *tiny.GRID)


def random_clip(frames=8):
    return Clip(tiny.frames(4, frames).numpy(), tiny.keys(4, frames).numpy(), None, None, 20)


def hooks(model):
    return sum(len(module._forward_pre_hooks) for module in model.world.modules())


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("point", ["blocks.1.space", "blocks.0.time"])
@torch.no_grad()
def test_the_weights_give_the_output_that_the_layer_computes(point, streamed):
    model = plain(tiny.model())
    layer, seen = model.world.stack.get_submodule(point), {}
    layer.register_forward_hook(lambda _, given, y: seen.update(given=given, y=y))
    with watch(model.world.stack, [point]) as found:
        if streamed:
            stream = model.start()
            for _ in range(3):  # past the end of the ring
                stream.step(tiny.keys(4))
        else:
            tau = torch.rand(1, 5)
            z = tiny.latents(1, 5, 4)
            velocity(model, z, tiny.keys(1, 5, 4, 2))(z, tau, 0 * tau)
    assert list(found) == [point]
    x, turn, *rest = seen["given"]
    _, _, v, gates = split_heads(layer.project(x), 1, layer.q_gain, *turn)
    v = rest[1].slots[1] if streamed and rest else v
    _, v, _ = with_registers(v, v, None, layer.registers)
    assert tiny.close(layer.out(merge_heads(found[point] @ v, gates)), seen["y"])


def test_watching_changes_no_frame_and_leaves_no_hook():
    model, keys = plain(tiny.model()), tiny.keys(4)
    with watch(model.world.stack) as found:
        watched = model.start().step(keys)
    assert len(found) == 4 and hooks(model) == 0
    assert np.array_equal(watched, model.start().step(keys))
    with pytest.raises(ZeroDivisionError), watch(model.world.stack):
        _ = 1 / 0
    with pytest.raises(MiraError, match="blocks.1.time"), watch(model.world.stack, ["block.1"]):
        pass
    assert hooks(model) == 0


@torch.no_grad()
def test_looks_are_laid_out_by_age_view_row_and_column(dino):
    model, clip = tiny.model(dino), random_clip()
    looks = read_attention(model, clip)
    z, keys = encode(model, clip)
    noisy, times = last_noised(z, 0.5)
    with watch(model.world.stack) as found:
        velocity(model, z, keys)(noisy, times, 0 * times)
    assert looks.space.shape == (3, 2, 2, *TOKENS, *TOKENS)
    query, key = 2 * 7 + 1 * 3 + 0, 3 * 7 + 0 * 3 + 2  # a view has six cells and a register
    assert looks.space[1, 1, 0, 2, 1, 0, 3, 0, 2] == found["blocks.1.space"][-2, 0, query, key]
    assert looks.time[1][0, 2, 1, 0, 2] == found["blocks.1.time"][query, 0, -1, -3]
    with pytest.raises(MiraError, match="tau"):
        read_attention(model, clip, 2)
    with pytest.raises(MiraError, match="masks"):
        cross_view(model, [clip, clip])


def test_same_object_is_one_at_chance_and_the_token_count_for_a_perfect_finder():
    shown = np.zeros(TOKENS)
    shown[0, 0, 1] = shown[2, 1, 2] = 0.5
    assert same_object(np.ones((5, *TOKENS, *TOKENS)), shown).tolist() == [1] * 5
    assert same_object(shown[..., None, None, None] * shown, shown) == pytest.approx(6)
    shown[2] = 0
    assert np.isnan(same_object(np.ones((*TOKENS, *TOKENS)), shown))


def test_a_habit_scores_no_more_than_its_control_and_a_finder_does(monkeypatch):
    model, clips = tiny.model(), []
    for column in range(3):
        masks = np.zeros((4, 8, *tiny.SIZE), np.uint8)
        masks[:2, :, 2, 8 * column] = BALL_LABEL
        masks[:2, :, 12, 12] = FIRST_CAR_LABEL  # only one other player sees it
        clips.append(replace(random_clip(), masks=masks))

    def scored(target):
        def looks(model, clip, tau):
            heat = 1e-6 + attention.cover(model, target(clip))
            return Looks(np.broadcast_to(heat, (1, 2, 2, *TOKENS, *TOKENS)), {})

        monkeypatch.setattr(attention, "read_attention", looks)
        return cross_view(model, clips)

    finder, habit = scored(lambda clip: clip), scored(lambda clip: clips[0])
    assert (finder["ball"] > 5.9).all() and (finder["ball_control"] < 0.1).all()
    assert habit["ball"].mean() > 1.9 and np.array_equal(habit["ball"], habit["ball_control"])
    assert np.isnan(finder["cars"]).all() and finder["ball_by_head"].shape == (3, 2, 2)


def test_the_widget_carries_the_weights_and_the_frames_by_age(dino):
    model, clip = tiny.model(dino), random_clip()
    widget, looks = AttentionMap(model, clip, (1, 1, 2)), read_attention(model, clip)
    assert np.allclose(np.frombuffer(widget.space, "<u2") / 65535, looks.space.ravel(), atol=1e-5)
    frames = np.frombuffer(widget.frames, np.uint8).reshape(3, 4, *tiny.SIZE, 3)
    assert np.array_equal(frames[1], clip.frames[:, -3]) and widget.about["query"] == 11
    assert widget.about["head"] == ["all", "all"]
    widget.close()


def test_the_widget_opens_on_the_puck_in_the_head_that_finds_it(monkeypatch):
    codec = SimpleNamespace(cfg=SimpleNamespace(grid=(3, 5), time_stride=2))
    model = SimpleNamespace(codec=codec, game="table", players=4, size=(48, 80), fps=20)
    real = unseen_clip(1, 2, model.size, game="table")
    clip = attention.with_masks(model, replace(real, masks=None))
    assert (clip.masks == real.masks).mean() > 0.995
    puck, space = attention.cover(model, real), np.full((1, 2, 3, 4, 3, 5, 4, 3, 5), 1 / 60)
    space[0, 1, 2] = puck / puck.sum()
    monkeypatch.setattr(attention_map, "read_attention", lambda *_: Looks(space, {}))
    widget = AttentionMap(model, clip)
    assert widget.about["head"] == [1, 2] and puck.flat[widget.about["query"]] == puck.max()
    assert widget.about["query"] in widget.about["ball"]["tokens"]
    widget.close()
    for head, view in enumerate(np.delete(range(4), attention.token_on(puck)[0])):
        space[0, 1, head] = puck / puck[view].sum() * (np.arange(4) == view)[:, None, None]
    assert attention_map.clearest(space[0], puck, attention.token_on(puck)) == (1, None)
    with pytest.raises(MiraError, match=r"head must be an index into \[2, 3\]"):
        AttentionMap(model, clip, head=(2, 0))
