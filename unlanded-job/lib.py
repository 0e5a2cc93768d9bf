"""The recipe's stages, each called as `train` calls it, but in processes of their own and by the clock."""
import ctypes, json, os, shutil, sys, time, traceback
T0 = float(os.environ.setdefault("T0", str(time.time())))
from collections import deque
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
import numpy as np, torch
from safetensors.torch import load_file, save_file
from torch import nn
from miralib.bodies import FIELDS
from miralib.codec import Codec
from miralib.config import parse
from miralib.data import Clip, rendered
from miralib.data.generate import match_seed
from miralib.device import choose, training_dtype
from miralib.disk_cache import concatenated
from miralib.errors import MiraError
from miralib.guide import truth
from miralib.guide.guide import make_guide
from miralib.guide.played import Played, _one_match
from miralib.guide.sketch import with_sketch
from miralib.guide.training.drawing import train_drawing
from miralib.guide.training.stages import fit_part
from miralib.kernels import plain
from miralib.loading import take_shipped_encoder
from miralib.recipes.matches import generated
from miralib.recipes.recipe import Recipe
from miralib.store import write_tensors
from miralib.training.latents import _pieces, encode_span
from miralib.training.loop import Monitor
from miralib.training.world import train_world
from miralib.world import WorldModel

HERE = Path(__file__).parent
SMOKE = bool(os.environ.get("SMOKE"))
RAW = json.loads((HERE / "recipe.json").read_text())
if SMOKE:
    RAW["data"]["seconds"], RAW["guide"]["seconds"] = 6, 30
    RAW["stages"][2]["critic"] |= {"life": 10, "rollouts": 2}
R = parse(Recipe, {k: v for k, v in RAW.items() if k != "format_version"}, "recipe")
BACK, D = Path(os.environ.get("BACK", ".")), Path(os.environ.get("MIRALIB_HOME", ".")) / "job"
LEFT = float(os.environ.get("SECONDS_LEFT", 0))
TRIAL = LEFT < 400 and not os.environ.get("REAL")
DUMMY = 999999  # the number of a match of random values, on which networks are compiled
rendered.JOB_BYTES = 2**31  # so that a match is played once

def now(): return time.time() - T0
def log(*a): print(f"[{now():5.0f}] " + " ".join(map(str, a)), flush=True)

_attend = plain.attend
def attend(q, k, v, mask):
    """`plain.attend`. Over 5 keys, plain products are far quicker on a GPU than its kernels."""
    if k.shape[2] > 5: return _attend(q, k, v, mask)
    g = q.unflatten(1, (k.shape[1], -1)).float()
    s = (g[..., None, :] * k[:, :, None, None]).sum(-1) * q.shape[-1] ** -.5
    if mask is not None: s = s.masked_fill(~mask, -torch.inf)
    return (s.softmax(-1)[..., None] * v[:, :, None, None]).sum(-2).flatten(1, 2).type_as(q)

def device():
    if not SMOKE:
        try:  # this process sleeps while it waits for the GPU, and leaves its core to the others
            cuda = ctypes.CDLL("libcuda.so.1"); cuda.cuInit(0); cuda.cuDevicePrimaryCtxSetFlags_v2(0, 4)
        except (OSError, AttributeError) as error: log("waits will spin:", error)
    dev = choose("cpu" if SMOKE else "cuda")
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(False)
    return dev, training_dtype("auto", dev)

def compiled(*nets):
    """Compile these, unless that has failed before. Timing kernels is useless on a shared GPU."""
    if os.environ["COMPILE"] != "1": return False
    import torch._inductor.config as c
    c.triton.autotune_pointwise = c.dynamic_scale_rblock = False
    c.force_shape_pad, plain.attend = True, attend
    for net in nets: net.compile(dynamic=False, backend="eager" if SMOKE else "inductor")
    return True

def new_codec():
    torch.manual_seed(R.codec_stage.fit.seed); c = Codec(R.codec); take_shipped_encoder(c); return c
def new_world():
    torch.manual_seed(R.stages[0].fit.seed); w = WorldModel(R.world, R.codec)
    torch.manual_seed(R.stages[0].fit.seed); return with_sketch(w, R.guide.sketch)
def new_guide():
    w = new_world(); torch.manual_seed(R.guide.dynamics.fit.seed); return make_guide(R.guide.networks, w)

# Data
def path(i): return D / f"{i:06}-000000.safetensors"
def moves_path(i): return D / f"p{i}.st"
def wait(paths, until):
    """The first of `paths` that exist without a gap, when all do or at `until`. One at least."""
    while not paths[0].exists() or (now() < until and not all(p.exists() for p in paths)): time.sleep(.2)
    return paths[:next((i for i, p in enumerate(paths) if not p.exists()), None)]
def files(n, until): return wait([path(i) for i in range(n)], until)
def moves(n, until): return Played(**concatenated(wait([moves_path(i) for i in range(n)], until)))
def claim(name):
    try: os.mkdir(D / f"claim-{name}"); return True
    except FileExistsError: return False
def share_out(target, numbers, make, stop=lambda: False):
    for i in numbers:
        if stop(): return
        if claim(name := target(i).name):
            try: write_tensors(target(i), make(i))
            except BaseException: os.rmdir(D / f"claim-{name}"); raise
def play(i): return _one_match(round(R.guide.seconds * 20), match_seed(R.guide.seed, i))
def joined(clips):
    return Clip(*(np.concatenate([getattr(c, n) for c in clips], 1) for n in ("frames", "keys", "masks")), None, 20)
def render(codec, dtype, i):
    data = generated(R.data, R.codec.size); data.workers = 1
    t0, m = now(), data.matches[i]; span = data.spans(m)[0]
    clips, t1 = list(data.clips(_pieces(m, span, 2), R.codec.size)), now()
    # Long clips, since each copy from a shared GPU waits for its turn.
    x, t2 = encode_span(codec, (joined(clips[n:n + 13]) for n in range(0, len(clips), 13)), m.events, span, dtype), now()
    x["state"] = truth.states(data, m, span, x["keys"])
    if i < R.guide.drawing.matches:
        for part in ("frames", "masks"): np.save(D / f"{i}-{part}.npy", np.concatenate([getattr(c, part) for c in clips], 1))
    if i < 8 or i % 8 == 0: log("match", i, f"render {t1-t0:.1f} encode {t2-t1:.1f} rest {now()-t2:.1f} z std {x['z'][:99].float().std():.2f}")
    return x
def make_dummy(t=20):
    cell = (t, 4, *R.codec.grid)
    write_tensors(path(DUMMY), dict(z=torch.randn(*cell, R.codec.channels).half(), keys=torch.rand(t, 4, 2, 9) < .5,
        ball=torch.rand(cell) < .1, replay=torch.zeros(t, dtype=torch.bool), state=torch.rand(t, 4, 7, FIELDS)))
    for part, last in (("frames", (3,)), ("masks", ())): np.save(D / f"{DUMMY}-{part}.npy", np.zeros((4, 2 * t, *R.codec.size, *last), np.uint8))
class Stash:
    """The frames that `render` kept, a whole match at a time."""
    def clips(self, pieces, size):
        for i in dict.fromkeys(p.match for p in pieces):
            frames, masks = (np.load(D / f"{i}-{n}.npy") for n in ("frames", "masks"))
            yield Clip(frames, None, masks, None, 20)

# Training
def read(net, file): net.load_state_dict(load_file(file))
def write(net, name):
    save_file({k: v.half().cpu().contiguous() for k, v in net.state_dict().items()}, tmp := D / f"{name}.tmp")
    shutil.copyfile(tmp, BACK / f"{name}.st"); tmp.replace(D / f"{name}.st")
def done(name): return D / f"{name}.done"

def timed(name, net, plan, train, end, *, keep=None, most=10**7, matches=None, tokens=0):
    """Train until the time `end`, and save as `keep`. The steps are planned when the decay begins."""
    decay, cfg = plan.fit.decay, replace(plan.fit, steps=10**7, decay=0.0)
    put, on_gpu = partial(object.__setattr__, cfg), next(net.parameters()).is_cuda
    if SMOKE: put("batch", 2); most = 8
    n = seen = replanned = 0
    begun = start = said = saved = None
    marks, queued = deque(maxlen=50), deque()
    def stop():
        nonlocal n, begun, start, said, saved, replanned
        if on_gpu:  # stay only a few steps ahead of the GPU, so that the clock tells its rate
            queued.append(torch.cuda.Event(blocking=True)); queued[-1].record()
            if len(queued) > 4: queued.popleft().synchronize()
        n += 1; t = now()
        if n == 1: log(name, "first step")
        if n == 6: begun = said = saved = t; log(name, "running")
        if n <= 6: return False
        if not marks or t > marks[-1][0] + .5: marks.append((t, n))
        left = max(0, end - t); fitting = min(most, n + 1 + int(left * (n - marks[0][1]) / max(t - marks[0][0], 1e-3)))
        if start is None:
            if left > decay * max(0, end - begun) and n < (1 - decay) * most: return False
            start = n; log(name, "plans", fitting, "steps")
        elif abs(fitting - cfg.steps) > 3 + .1 * (cfg.steps - n) or t > end + 1: replanned += 1
        else: return n >= cfg.steps
        put("steps", n if t > end + 1 else max(n, fitting)); put("decay", max(1, cfg.steps - start) / cfg.steps if decay else 0.0)
        return n >= cfg.steps
    def watch(_, h, total):
        nonlocal said, seen, saved
        if begun is None: seen = len(h); return
        if now() > said + (6 if TRIAL else 40):
            rows, each = h[seen:][-100:], (now() - said) / (len(h) - max(seen, 6)); said, seen = now(), len(h)
            losses = {k: round(float(np.mean([r[k] for r in rows])), 5) for k in h[-1] if k not in ("step", "seconds")}
            log(name, len(h), f"{1e3 * each:.1f}ms", f"{tokens / each / 1e3:.0f}k tokens/s" if tokens else "", losses)
        if keep and now() > saved + (10 if TRIAL else 90): write(net, keep); saved = now()
    planned = replace(plan); object.__setattr__(planned, "fit", cfg)
    h = train(planned, Monitor(bar=False, stop=stop, watch=watch))
    net.load_state_dict({k: v.half() for k, v in net.state_dict().items()})
    log(name, "DONE", len(h), "steps,", matches, "matches,", f"{len(h) * tokens / 1e6:.1f}M tokens," if tokens else "", f"{torch.cuda.max_memory_reserved() / 1e9:.1f}GB" if on_gpu else "")
    if name.startswith("warm"): return
    if keep: write(net, keep)
    thin = [{k: round(float(np.mean([r[k] for r in h[i:i + 50]])), 5) for k in h[i]} | {"step": h[i:i + 50][-1]["step"]} for i in range(0, len(h), 50)]
    about = dict(fit=asdict(cfg), matches=matches, tokens=len(h) * tokens, replanned=replanned, seconds=now() - begun, steps=thin)
    (BACK / f"{name}.json").write_text(json.dumps(about | {k: os.environ[k] for k in ("COMPILE", "MIRALIB_CUDA_GRAPHS")}))
    done(name).touch()

def world_stage(w, number, got, end, dtype, name=None, **k):
    plan = R.stages[number] if got != [path(DUMMY)] else replace(R.stages[number], matches=None)
    tokens = plan.fit.batch * plan.latents * plan.players * R.codec.grid[0] * R.codec.grid[1]
    timed(name or plan.name, w, plan, lambda p, m: train_world(w, got, p, dtype=dtype, monitor=m), end, matches=len(got), tokens=tokens, **k)
def guide_stage(g, part, data, end, name=None, **k):
    count = len(data.live if isinstance(data, Played) else data)
    timed(name or part, getattr(g, part), getattr(R.guide, part), lambda p, m: fit_part(g, part, p, lambda: data, lambda _: data, monitor=m), end, keep=None if name else part, matches=count, **k)
def drawing_stage(both, got, end, dtype, name=None):
    plan = replace(R.guide.drawing, matches=DUMMY + 1)  # `got` has been cut already
    timed(name or "drawing", both, plan, lambda p, m: train_drawing(both.codec, both.marks, Stash(), got, p, dtype=dtype, monitor=m), end, keep=None if name else "drawing", matches=len(got))
def warm(net, run):
    """Compile by a few steps, which are then undone."""
    start = {k: v.clone() for k, v in net.state_dict().items()}
    try: run()
    except MiraError as error: log("warming:", error)
    net.load_state_dict(start); torch.cuda.empty_cache()

# Processes
COMPILER_FAILED = 3
def attempt(name, task, compile, graphs):
    os.environ.update(COMPILE=str(compile), MIRALIB_CUDA_GRAPHS=str(graphs))
    try: task(); code = 0
    except BaseException as error:
        text = traceback.format_exc(); log(name, "FAILED\n" + text[-7000:])
        code = COMPILER_FAILED if type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton")) else 1
    sys.stdout.flush(); os._exit(code)
def launch(tasks):
    """Each task has a process. One that fails is tried again without the compiler, or without graphs."""
    if len(sys.argv) > 1: return attempt(sys.argv[1], tasks[sys.argv[1]], *sys.argv[2:])
    D.mkdir(parents=True, exist_ok=True); make_dummy()
    from transformers import AutoModel, Dinov2Model  # imported once, for all
    import torch._dynamo, torch._inductor.compile_fx
    log("imported; trial:", TRIAL)
    if not (probe := os.fork()):
        try: torch.zeros(1, device=device()[0]); os._exit(0)
        except BaseException: traceback.print_exc(); os._exit(1)
    forks = os.waitpid(probe, 0)[1] == 0; log("forking works:", forks)
    running = {}
    def start(name, tries, compile, graphs):
        if not (pid := os.fork()):
            if not forks: os.execv(sys.executable, [sys.executable, sys.argv[0], name, str(compile), str(graphs)])
            attempt(name, tasks[name], compile, graphs)
        running[pid] = name, tries, compile, graphs
    off = lambda variable, name: name in os.environ.get(variable, "").split()
    for name in tasks: start(name, 1, int(not off("NO_COMPILE", name)), int(not off("NO_GRAPHS", name)))
    while running and now() < LEFT - 4:
        time.sleep(.2)
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended: continue
            (name, tries, compile, graphs), code = running.pop(pid), os.waitstatus_to_exitcode(status)
            if code and tries < (1 if SMOKE else 4):
                if code == COMPILER_FAILED or not graphs: compile, graphs = 0, graphs or compile
                else: graphs = 0
                log(name, f"RETRY after exit {code}: compile {compile}, graphs {graphs}"); start(name, tries + 1, compile, graphs)
            else: log(name, "exit", code)
    for pid, (name, *_) in running.items(): log(name, "KILLED at the deadline"); os.kill(pid, 9)
    log("finished:", sorted(p.stem for p in D.glob("*.done")), f"{sum(p.stat().st_size for p in BACK.iterdir()) / 1e6:.1f}MB")
