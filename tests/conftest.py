"""Fixtures that the model's tests share."""

import socket

import pytest


@pytest.fixture
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    """The folder of a DINOv2 of three narrow blocks and random weights, which fits `tiny.CODEC`."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    cfg = Dinov2Config(
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        patch_size=4,
        image_size=12,
        initializer_range=0.2,
    )
    folder = tmp_path_factory.mktemp("dino")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        Dinov2Model(cfg).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MIRALIB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def unrehearsed(monkeypatch):
    """Results without the rehearsal, which takes seconds. test_staleness.py has it."""
    from miralib.experiments import rehearsal

    monkeypatch.setattr(rehearsal, "scenes", lambda jobs, model, game: {})


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """A machine with no network, on which nothing has been downloaded yet."""
    import huggingface_hub

    from miralib.codec.extractor import extractor

    def unreachable(*args, **kwargs):
        raise socket.gaierror("the network is unreachable")

    huggingface_hub.close_session()  # it may hold an open connection
    extractor.cache_clear()
    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
