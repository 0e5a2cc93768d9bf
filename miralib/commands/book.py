"""Commands for readers and teachers."""

import shlex
from pathlib import Path

from tyro.conf import Positional

from miralib.game import GameName


def lab(directory: Positional[Path | None] = None, port: int = 8888, browser: bool = True) -> None:
    """Copy the book to a folder, never over a changed file, and open it in JupyterLab.

    Args:
        directory: Where the chapters go.
        port: JupyterLab's port, on this machine only.
        browser: Open a browser window.
    """
    from miralib.lab import lab

    lab(directory, port=port, browser=browser)


def serve(
    model: Positional[Path | None] = None,
    host: str = "127.0.0.1",
    port: int = 8800,
    guests: int = 40,
    seed: int = 0,
    device: str = "auto",
    guide: bool = True,
    game: GameName | None = None,
) -> None:
    """Share one generated match: each guest takes a seat in a browser, or watches.

    Args:
        model: A model's folder or Hugging Face name. The default is the shipped model.
        host: The address to listen on. 0.0.0.0 lets other machines in.
        port: 0 takes any that is free.
        guests: How many may be there at once.
        seed: Of the sampling noise.
        device: auto, cpu, cuda, cuda:N or mps.
        guide: Without the model's guide, the transformer works alone, as in the paper.
        game: Whose shipped model. The default is the arena's.
    """
    from miralib.loading import load
    from miralib.play.server import serve

    serve(load(model, device, guide=guide, game=game), host, port, seed, guests)


def export(
    directory: Positional[Path],
    model: Path | None = None,
    guide: bool = True,
    game: GameName | None = None,
) -> None:
    """Write a static web page that plays a model in the reader's browser.

    Args:
        directory: A new folder, which any web server can serve.
        model: A model's folder or Hugging Face name. The default is the shipped model.
        guide: A page cannot run a guide, so a model that has one needs --no-guide.
        game: Whose shipped model. The default is the table's.
    """
    from miralib.game import TABLE
    from miralib.loading import load
    from miralib.play.web.export import export

    loaded = load(model, "cpu", guide=guide, game=game or (None if model else TABLE))
    print("Recording the model's step, which takes up to a minute.", flush=True)
    size = export(loaded, directory)
    command = shlex.join(["python", "-m", "http.server", "-b", "127.0.0.1", "-d", str(directory)])
    print(f"Wrote {size / 1e6:.1f} MB to {directory}. To try it on this machine:\n{command}")


def handout(directory: Positional[Path]) -> None:
    """Write a copy of the chapters and the assignments for students, without the solutions.

    Args:
        directory: A folder that has no chapters yet.
    """
    from miralib.classroom import handout

    print(f"Wrote {len(handout(directory))} chapters and the assignments to {directory}")


def mark(
    submissions: Positional[Path], out: Path = Path("marks.csv"), seconds: float = 120
) -> None:
    """Mark the assignments of a class. This runs the students' code, with your permissions.

    Args:
        submissions: It has a folder for each student.
        out: A new CSV file, with each step's verdict.
        seconds: The most that one student's code may take.
    """
    from miralib.assignments.checking import STEPS
    from miralib.assignments.marking import mark

    print(mark(submissions, out, seconds)[["student", *STEPS, "total"]].to_string(index=False))
    print(f"There are {sum(map(len, STEPS.values()))} steps. Their verdicts are in {out}")


def fetch(reruns: bool = False) -> None:
    """Download every pretrained network that the chapters need, for a room with no network.

    Args:
        reruns: Also those of the experiments' reruns, which are 2.5 GB more.
    """
    from miralib.classroom import fetch

    print(f"The networks are in {fetch(reruns)}. Set HF_HUB_OFFLINE=1 where there is no network.")
