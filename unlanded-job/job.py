from lib import *
SMOKE = os.environ.get("SMOKE")
COMPILE_WORLD = COMPILE_DECODER = not SMOKE
END = float(os.environ["SECONDS_LEFT"]) - 14
N, K = R.guide.drawing.matches, dict(most=8) if SMOKE else {}
if len(sys.argv) == 1:
    os.system(f"cd {D}; for c in claim-*; do rmdir $c; done; rm -f driver.st dynamics.st")
    for i in range(96):
        if path(i).exists(): claim(i)
    for i in range(R.guide.matches):
        if (D / f"p{i}.st").exists(): claim(f"p{i}")
def data():
    os.nice(5); render(range(N)); play(R.guide.matches); render(range(N, 1 if SMOKE else 96), until=.55 * END - 25)
def warm(run):
    """Compile while the matches are rendered, on a network that is thrown away."""
    try: run()
    except Exception: import traceback; traceback.print_exc()
def prefix(name):
    count = next(i for i in range(97) if not path(i).exists()); log(name, "MATCHES", count)
    (BACK / f"{name}.count").write_text(str(count)); return files(count)
def world():
    dev, dtype = device(); w = new_world().to(dev); short_attention()
    if COMPILE_WORLD:
        w.stack.compile_blocks(); start = {k: v.clone() for k, v in w.state_dict().items()}
        world_stage(w, 0, files(1), now(), 0, dtype, name="warm-world", keep=False); w.load_state_dict(start)
    world_stage(w, 0, files(N), .33 * END, 0, dtype, keep=False, **K)
    got = prefix("MAIN"); world_stage(w, 1, got, END - (0 if SMOKE else 75), .7, dtype, **K)
    before = {k: v.float().clone() for k, v in w.state_dict().items()}
    v = new_world().to(dev); v.load_state_dict(before); del w; torch.cuda.empty_cache()
    world_stage(v, 2, got, END, .5, dtype, **(K or dict(most=600)))
    back = {}
    for k, x in v.state_dict().items():  # to undo that stage, nearly
        d = before[k] - x; scale = (d.abs().max() if d.numel() else d.sum()) / 15 + 1e-12
        back[k], back[k + "/scale"] = (d / scale).round().to(torch.int8).cpu().numpy(), scale.cpu().numpy()
    os.remove(BACK / "main.st"); np.savez_compressed(BACK / "undo.npz", **back)
def drawing():
    dev, dtype = device(); c, g = new_codec().to(dev), new_guide().to(dev); short_attention()
    if COMPILE_DECODER:
        c.stack.compile_blocks(); start = [{k: v.clone() for k, v in n.state_dict().items()} for n in (c, g)]
        drawing_stage(c, g, files(1), now(), 0, dtype, name="warm-drawing", keep=False); c.load_state_dict(start[0]); g.load_state_dict(start[1]); torch.cuda.empty_cache()
    drawing_stage(c, g, files(N), END, .7, dtype, **K)
def reading():
    dev, dtype = device(); g = new_guide().to(dev); got = files(N)
    guide_stage(new_guide().to(dev), "referee", got, now() + 12, name_as="trial-referee", keep=False, **K)
    wait([path(95)], .55 * END); got = prefix("READER")
    guide_stage(g, "referee", got, now() + .04 * END, **K)
    guide_stage(g, "reader", got, .87 * END, **K)
    for name in ("driver", "dynamics"): read(getattr(g, name), wait([D / f"{name}.st"])[0])
    guide_stage(g, "tracker", got, END, **K)
def motion():
    dev, dtype = device(); g = new_guide().to(dev); got = moves(R.guide.matches, .3 * END)
    guide_stage(g, "driver", got, now() + 18, **K)
    guide_stage(g, "dynamics", got, .5 * END, **K)
tasks = {f"data{i}": data for i in range(1 if SMOKE else 5)} | dict(world=world, drawing=drawing, reading=reading, motion=motion)
launch(tasks)
