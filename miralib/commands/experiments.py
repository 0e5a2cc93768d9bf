"""Commands that list and run experiments."""

import json as json_module
import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from miralib.errors import MiraError
from miralib.game import ARENA, GAMES, TABLE, GameName


def experiments(
    json: bool = False,
    scale: Literal["smoke", "cpu", "gpu"] = "cpu",
    game: GameName | None = None,
    scores: Path | None = None,
    yours: bool = False,
) -> None:
    """List the experiments, each with its verdict, and whether that is stale.

    Args:
        json: Print JSON, not a table.
        scale: Whose results to list.
        game: Likewise. The default is both games, but with --json the arena.
        scores: List nothing, but write each recorded score of each seed and clip to this CSV file.
        yours: With --scores, take your last run of each experiment, and not the recorded one.
    """
    from miralib.experiments.paper import statuses

    if scores:
        if json:
            raise MiraError("--scores writes CSV, so leave out --json.")
        _write_scores(scores.expanduser(), scale, [game] if game else GAMES, yours)
    elif yours:
        raise MiraError("--yours goes with --scores FILE.csv.")
    elif json:
        print(json_module.dumps(statuses(scale, game or ARENA), indent=1))
    else:
        _list(scale, game)


def _list(scale: str, game: str | None) -> None:
    from miralib.experiments.paper import statuses, table
    from miralib.experiments.report import listing
    from miralib.experiments.scoreboard import tally

    games = [game] if game else [TABLE, ARENA] if scale in table.CLIPS else [ARENA]
    found = {each: statuses(scale, each) for each in games}
    for each, rows in found.items():
        print(f"The {each}, at {scale} scale (--game {each}):\n\n{listing(rows)}\n")
    if len(games) > 1 and scale != "smoke":
        print(tally({(x["name"], x["game"]): x["verdict"] for each in games for x in found[each]}))


def _write_scores(path: Path, scale: str, games: Sequence[str], yours: bool) -> None:
    from miralib.experiments import results, tidy

    if path.suffix.lower() != ".csv":
        raise MiraError(f"--scores writes CSV, so its name must end in .csv, and {path} does not.")
    names = results.own_names if yours else results.recorded_names
    read = results.latest if yours else results.recorded
    found = [x for game in games for name in names(scale, game) if (x := read(name, scale, game))]
    if older := [f"{x.name} ({x.game})" for x in found if not tidy.has_values(x)]:
        print(f"Left out, since they kept only means and intervals: {', '.join(older)}.")
    if not (kept := [result for result in found if tidy.has_values(result)]):
        hint = "Run an experiment first." if yours else "For your own runs, add --yours."
        raise MiraError(f"No result at {scale} scale has its seeds' and clips' scores. {hint}")
    tidy.write_csv(table := tidy.score_table(kept), path)
    print(f"{len(table):,} scores of {len(kept)} result{'s' * (len(kept) > 1)} are in {path}")


def experiment(
    name: Positional[str],
    scale: Literal["smoke", "cpu", "gpu"] = "cpu",
    seed: int = 0,
    model: Path | None = None,
    device: str = "auto",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    record: bool = False,
    workers: int | None = None,
    slurm: str | None = None,
    rerun: bool = False,
    game: GameName = ARENA,
    arm: str | None = None,
    out: Path | None = None,
    shipped: bool = False,
) -> None:
    """Run experiments. Finished arms are kept, so run it again to resume.

    Args:
        name: As `miralib experiments` lists it. Several go between commas, and "all" is all.
        scale: The size of the data, the models and the budgets.
        seed: Of the sampling noise, and the first of a trained arm's three.
        model: A model's folder, for the arms that are not trained. The default is the shipped one.
        device: auto, cpu, cuda, cuda:N or mps.
        precision: auto is bf16 where the hardware has it.
        record: For the book's authors: replace its recorded results. With "all", only those that
            are missing or stale.
        workers: Spread the arms over this many processes, which take the GPUs in turn.
        slurm: A Slurm partition, in which each worker is a job.
        rerun: Train and score every arm again, whatever the cache holds.
        game: In which the arms are trained and scored.
        arm: Score nothing, but save this arm's model of --seed. It is trained if need be.
        out: The new folder for that model, which `miralib serve` and `miralib.load` open.
        shipped: With --arm, take the book's own model, which the table's `forcing` has.
    """
    from miralib.experiments import report, results, runner
    from miralib.experiments.cache import ExperimentCache
    from miralib.experiments.paper import EXPERIMENTS, define, unrecorded
    from miralib.experiments.plan import every
    from miralib.experiments.shipped import shipped_arm
    from miralib.experiments.workers import run_in_workers
    from miralib.model import Model

    if record and (model or seed):
        raise MiraError("A recorded result is of the shipped model, with seed 0.")
    names = [part.strip() for part in name.split(",")]
    if name == "all":
        names = unrecorded(scale, game) if record else list(EXPERIMENTS[game])
    defined = [define(each, scale, game) for each in names]
    if arm or out or shipped:
        if not (arm and out) or len(defined) != 1 or record or rerun or workers or slurm:
            raise MiraError(
                "--arm and --out go together, with one experiment, and without --record, --rerun, "
                "--workers or --slurm."
            )
        if (out := out.expanduser()).exists():
            raise MiraError(f"{out} exists already. Delete it, or choose another name.")
        if shipped and ((game, scale, seed) != (TABLE, "cpu", 0) or model):
            raise MiraError("A shipped arm is of --game table at cpu scale, with seed 0.")
        if shipped:
            trained = shipped_arm(names[0], arm, device)
        else:
            given = runner.given_model(model, game, device, precision)
            trained = runner.arm_model(defined[0], arm, given, seed)
        if not isinstance(trained, Model):
            raise MiraError(f"The arm {arm!r} is more than a model. Use `arm_model` in Python.")
        trained.save(out)
        print(f"The model is in {out}. Drive it with: miralib serve {shlex.quote(str(out))}")
        return
    if record:
        runner.check_recordable(defined)
    if not defined:
        print("Every recorded result is up to date.")
        return
    if workers is None and not slurm:
        given = runner.given_model(model, game, device, precision)
        for each in defined if rerun else ():  # all at first, since experiments share arms
            ExperimentCache(given).forget(every(runner.prepare(each, given, seed)))
        made = (runner.run(each, given, seed) for each in defined)
    else:
        count = 1 if workers is None else workers
        made = run_in_workers(defined, count, model, seed, device, precision, slurm, rerun)
    with closing(made):
        for result in made:
            path = results.own_path(result)
            if record:
                path = results.recorded_path(runner.publish(result).name, scale, game)
            print(f"{report.markdown(result)}\n\nThe result is in {path}\n", flush=True)
