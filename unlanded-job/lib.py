"""The recipe's stages, each called as `train` calls it, but in processes of their own and by the clock."""
import os, sys, time, json
T0 = float(os.environ.setdefault("T0", str(time.time())))
import numpy as np, torch
from dataclasses import replace, asdict
from functools import partial
from pathlib import Path
from torch import nn
from safetensors.torch import save_file, load_file
from miralib.codec import Codec
from miralib.config import parse
from miralib.data import Clip, rendered
from miralib.device import choose, training_dtype
from miralib.guide import truth
from miralib.guide.guide import make_guide
from miralib.guide.played import Played, _one_match
from miralib.guide.sketch import with_sketch
from miralib.guide.training.drawing import train_drawing
from miralib.guide.training.stages import fit_part
from miralib.data.generate import match_seed
from miralib.kernels import plain
from miralib.loading import take_shipped_encoder
from miralib.recipes.matches import generated
from miralib.recipes.recipe import Recipe
from miralib.store import write_tensors
from miralib.training.latents import encode_span, _pieces
from miralib.training.loop import Monitor, OutOfTime
from miralib.training.world import train_world
from miralib.world import WorldModel
BACK = Path(os.environ.get("BACK", ".")); D = Path(os.environ.get("MIRALIB_HOME", ".")) / "job"; D.mkdir(parents=True, exist_ok=True)
raw = json.load(open(os.environ.get("RECIPE", "recipe.json"))); raw.pop("format_version", None)
R = parse(Recipe, raw, "recipe")
rendered.JOB_BYTES = 2**31
now = lambda: time.time() - T0
def log(*a): print(f"[{now():5.0f}]", *a, flush=True)
_attend = plain.attend
def attend(q, k, v, mask):
    if k.shape[2] > 5 or q.is_cpu: return _attend(q, k, v, mask)
    g = q.unflatten(1, (k.shape[1], -1)); s = (g[..., None, :] * k[:, :, None, None]).sum(-1) * q.shape[-1] ** -.5
    if mask is not None: s = s.masked_fill(~mask, -torch.inf)
    return (s.softmax(-1)[..., None] * v[:, :, None, None]).sum(-2).flatten(1, 2).type_as(q)
def short_attention(): plain.attend = attend
def device():
    dev = choose(); torch.backends.cuda.matmul.allow_tf32 = True
    return dev, training_dtype("auto", dev)
def new_codec():
    torch.manual_seed(R.codec_stage.fit.seed); c = Codec(R.codec); take_shipped_encoder(c); return c
def new_world():
    torch.manual_seed(R.stages[0].fit.seed); w = WorldModel(R.world, R.codec)
    torch.manual_seed(R.stages[0].fit.seed); return with_sketch(w, R.guide.sketch)
def new_guide():
    w = new_world(); torch.manual_seed(R.guide.dynamics.fit.seed); return make_guide(R.guide.networks, w)
def path(i): return D / f"{i:06}-000000.safetensors"
def wait(paths, until=1e9):
    while not all(p.exists() for p in paths) and now() < until: time.sleep(.2)
    return [p for p in paths if p.exists()]
def files(n, until=1e9):
    got = wait([path(i) for i in range(n)], until); log("files", len(got), "of", n); return got
def claim(name):
    try: os.mkdir(D / f"claim-{name}"); return True
    except FileExistsError: return False
def render(numbers, until=1e9):
    dev, dtype = device(); codec = new_codec().to(dev); data = generated(R.data, R.codec.size); data.workers = 1
    for i in numbers:
        if now() > until or not claim(i): continue
        t = now(); m = data.matches[i]; span = data.spans(m)[0]
        clips = list(data.clips(_pieces(m, span, 2), R.codec.size)); t1 = now()
        x = encode_span(codec, clips, m.events, span, dtype); t2 = now()
        x["state"] = truth.states(data, m, span, x["keys"])
        if i < R.guide.drawing.matches:
            for part in ("frames", "masks"): np.save(D / f"{i}-{part}.npy", np.concatenate([getattr(c, part) for c in clips], 1))
        write_tensors(path(i), x); log("match", i, f"render {t1-t:.1f} encode {t2-t1:.1f} rest {now()-t2:.1f}", m.seed)
class Stash:
    def clips(self, pieces, size):
        for p in pieces:
            f, m = (np.array(np.load(D / f"{p.match}-{n}.npy", mmap_mode="r")[:, p.start:p.start + p.frames]) for n in ("frames", "masks"))
            yield Clip(f, None, m, None, 20)
def play(n):
    for i in range(n):
        if claim(f"p{i}"): write_tensors(D / f"p{i}.st", _one_match(round(R.guide.seconds * 20), match_seed(R.guide.seed, i)))
def moves(n, until=1e9):
    wait([D / "p0.st"])
    from miralib.disk_cache import concatenated
    got = wait([D / f"p{i}.st" for i in range(n)], until); log("played", len(got), "of", n)
    return Played(**concatenated(got))
def read(net, file):
    net.load_state_dict(load_file(file))
def timed(name, net, plan, train, end, decay, keep=True, most=10**7):
    """Train until the time `end`. The number of steps is settled when the decay begins."""
    cfg = replace(plan.fit, steps=10**7, decay=0.0); put = partial(object.__setattr__, cfg)
    n, marks, s, hist = 0, [], dict(begun=None, start=None, replanned=0, said=0), []
    def stop():
        nonlocal n
        n += 1; t = now()
        if n == 6: s["begun"] = t; log(name, "running")
        if n <= 6: return False
        if not marks or t > marks[-1][0] + .5: marks.append((t, n))
        back = marks[max(0, len(marks) - 50)]; rate = (n - back[1]) / max(t - back[0], 1e-3)
        if s["start"] is None and (t >= end - decay * (end - s["begun"]) or n >= (1 - decay) * most):
            s["start"] = n; put("steps", min(most, n + 2 + int(.96 * rate * max(0, end - t)))); put("decay", (cfg.steps - n) / cfg.steps if decay else 0.0)
            log(name, "settled", cfg.steps, cfg.decay)
        elif s["start"] and n + 2 < cfg.steps and t + (cfg.steps - n) / max(rate, 1e-3) > end + 2 + .1 * max(0, end - t):
            put("steps", n + 2 + int(rate * max(0, end - t))); put("decay", (cfg.steps - s["start"]) / cfg.steps if decay else 0.0); s["replanned"] += 1
        return n >= cfg.steps
    def watch(_, h, total):
        if now() > s["said"] + (15 if end > 110 else 5):
            last = h[s.get("seen", 0):]; s["said"], s["seen"] = now(), len(h); rows = last[-100:]
            log(name, len(h), f"{1e3*np.mean([r['seconds'] for r in last]):.1f}ms", {k: round(float(np.mean([r[k] for r in rows if k in r])), 5) for k in h[-1] if k not in ("step", "seconds")})
    if dev_is_cpu(net): put("batch", 2)
    h = train(replace_fit(plan, cfg), Monitor(bar=False, stop=stop, watch=watch))
    net.load_state_dict({k: v.half() for k, v in net.state_dict().items()})
    log(name, "DONE", len(h), s, f"{torch.cuda.max_memory_allocated()/1e9:.1f}GB" if torch.cuda.is_initialized() else "")
    if keep:
        save_file({k: v.half().cpu().contiguous() for k, v in net.state_dict().items()}, D / f"{name}.tmp"); os.system(f"cp {D}/{name}.tmp {BACK}/{name}.st; mv {D}/{name}.tmp {D}/{name}.st")
    thin = [{k: round(float(np.mean([r[k] for r in h[i:i+50] if k in r])), 5) for k in h[i]} | {"step": h[i:i+50][-1]["step"]} for i in range(0, len(h), 50)]
    json.dump({"fit": asdict(cfg), "replanned": s["replanned"], "steps": thin}, open(BACK / f"{name}.json", "w"))
def dev_is_cpu(net): return next(net.parameters()).is_cpu
def replace_fit(plan, cfg):
    new = replace(plan); object.__setattr__(new, "fit", cfg); return new
def world_stage(w, number, got, end, decay, dtype, name=None, **k):
    plan = R.stages[number]
    timed(name or plan.name, w, plan, lambda p, m: train_world(w, got, p, dtype=dtype, monitor=m), end, decay, **k)
def guide_stage(g, name, data, end, decay=.7, name_as=None, **k):
    timed(name_as or name, getattr(g, name), getattr(R.guide, name), lambda p, m: fit_part(g, name, p, lambda: data, lambda _: data, monitor=m), end, decay, **k)
def drawing_stage(c, g, got, end, decay, dtype, plan=None, name="drawing", **k):
    both = nn.ModuleDict({"codec": c, "marks": g.marks})
    timed(name, both, plan or R.guide.drawing, lambda p, m: train_drawing(c, g.marks, Stash(), got, p, dtype=dtype, monitor=m), end, decay, **k)
def launch(tasks):
    """tasks: name -> function. Forked, if CUDA allows that."""
    import multiprocessing as mp, subprocess
    if len(sys.argv) > 1: return tasks[sys.argv[1]]()
    log("imported")
    from transformers import AutoModel, Dinov2Model
    import torch._dynamo, torch._inductor.compile_fx
    ctx = mp.get_context("fork"); probe = ctx.Process(target=lambda: os._exit(int(torch.cuda._is_in_bad_fork()))); probe.start(); probe.join()
    log("bad fork", probe.exitcode)
    if probe.exitcode or os.environ.get("SPAWN"):
        for p in [subprocess.Popen([sys.executable, sys.argv[0], n]) for n in tasks]: p.wait()
        return
    procs = [ctx.Process(target=f, name=n) for n, f in tasks.items()]
    for p in procs: p.start()
    for p in procs: p.join()
    log("exits", {p.name: p.exitcode for p in procs})
