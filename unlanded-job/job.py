"""Which stage runs when. With under 400 s it is a trial: little data, and no stage waits for another."""
from lib import *
END = LEFT - 14
FIRST, MATCHES, PLAYED = (2, 4, 6) if TRIAL else (R.guide.drawing.matches, R.data.matches, R.guide.matches)
if SMOKE: FIRST, MATCHES, PLAYED = 1, 2, 2
DATA_END = (.6 if TRIAL else .38) * END
CRITIC = 12 if TRIAL else float(os.environ.get("CRITIC_SECONDS", 100))
def until(share): return now() + 20 if TRIAL and not SMOKE else share * END

def data(number):
    os.nice(3); ready = D / "renderer"
    if number == 0:  # one process compiles the renderer, while the others play
        from miralib.arena import Match
        try: Match(0).render_with_masks(R.codec.size); log("renderer compiled")
        finally: ready.touch()
    share_out(moves_path, range(PLAYED), play, ready.exists); wait([ready], 0)
    dev, dtype = device(); one = partial(render, new_codec().to(dev), dtype)
    share_out(path, range(FIRST), one)
    share_out(moves_path, range(PLAYED), play, lambda: now() > .2 * END and moves_path(1).exists())
    share_out(path, range(MATCHES), one, lambda: now() > DATA_END - 20)

def world():
    dev, dtype = device(); w = new_world().to(dev)
    if not done("main").exists() and compiled(*w.stack.blocks, w.conditioning):
        warm(w, lambda: world_stage(w, 0, [path(DUMMY)], 0, dtype, "warm-world"))
    if (D / "world.st").exists(): read(w, D / "world.st"); log("world RESUMES from its last weights")
    if not done("early").exists():
        got = files(FIRST, .3 * END)
        world_stage(w, 0, got, now() + 14 if TRIAL else DATA_END, dtype, keep="world")
    if not done("main").exists():
        world_stage(w, 1, files(MATCHES, DATA_END), END - CRITIC, dtype, keep="world")
    before = {k: v.float().to(dev) for k, v in load_file(D / "world.st").items()}
    del w; torch.cuda.empty_cache(); plain.attend = sys.modules["lib"]._attend
    w = new_world().to(dev); w.load_state_dict(before)
    got = files(json.loads((BACK / "main.json").read_text())["matches"], 0)
    world_stage(w, 2, got, END, dtype, most=R.stages[2].fit.steps)
    undo = {}  # the weights before the critic, nearly: there is no room for both
    for k, x in w.state_dict().items():
        d = (before[k] - x).cpu(); scale = (d.abs().max() if d.numel() else d.sum()) / 15 + 1e-12
        undo[k], undo[k + "/scale"] = (d / scale).round().to(torch.int8).numpy(), scale.numpy()
    write(w, "world"); np.savez_compressed(D / "undo.npz", **undo)
    if sum(p.stat().st_size for p in (*BACK.iterdir(), D / "undo.npz")) < 27.3e6: shutil.copy(D / "undo.npz", BACK)

def critic():
    dev, dtype = device(); w, got = new_world().to(dev), files(1, 0)
    world_stage(w, 2, got, now() + 16, dtype, "trial-critic")

def drawing():
    dev, dtype = device(); both = nn.ModuleDict({"codec": new_codec(), "marks": new_guide().marks}).to(dev)
    if compiled(*both.codec.stack.blocks):
        warm(both, lambda: drawing_stage(both, [path(DUMMY)], 0, dtype, "warm-drawing"))
    if (D / "drawing.st").exists(): read(both, D / "drawing.st"); log("drawing RESUMES from its last weights")
    drawing_stage(both, files(FIRST, .3 * END), END, dtype)

def dynamics():
    got = moves(2, END); g = new_guide().to(device()[0])
    if compiled(g.dynamics): warm(g, lambda: guide_stage(g, "dynamics", got, 0, "warm-dynamics"))
    guide_stage(g, "dynamics", moves(PLAYED, .21 * END), END if TRIAL else .72 * END)

def driver():
    got = moves(PLAYED, .21 * END); g = new_guide().to(device()[0])
    guide_stage(g, "driver", got, until(.36))

def reader():
    got = files(1 if TRIAL else MATCHES, DATA_END); g = new_guide().to(device()[0]); compiled(g.reader)
    guide_stage(g, "reader", got, END if TRIAL else .76 * END)

def referee():
    got = files(1 if TRIAL else MATCHES, DATA_END); g = new_guide().to(device()[0])
    guide_stage(g, "referee", got, until(.5), most=8000)

def tracker():
    got = files(1 if TRIAL else MATCHES, DATA_END); g = new_guide().to(device()[0])
    if not TRIAL:
        if compiled(g.tracker, g.dynamics, g.driver): warm(g, lambda: guide_stage(g, "tracker", got[:1], 0, "warm-tracker"))
        names = ("driver", "dynamics", "reader")
        while now() < .8 * END and not all(done(name).exists() for name in names): time.sleep(.2)
        for name in names: read(getattr(g, name), wait([D / f"{name}.st"], 0)[0])
    guide_stage(g, "tracker", got, until(1))

tasks = {f"data{i}": partial(data, i) for i in range(1 if SMOKE else 2 if TRIAL else 8)}
tasks |= {f.__name__: f for f in (world, drawing, dynamics, driver, reader, referee, tracker, *[critic] * TRIAL)}
launch(tasks)
