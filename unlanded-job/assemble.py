"""assemble.py BACK OUT [--no-critic]: make a model, with its recipe and histories, of the job's files."""
from lib import *
from miralib.model import Model
from miralib.recipes.matches import make_opening
back, out, critic = Path(sys.argv[1]), Path(sys.argv[2]), "--no-critic" not in sys.argv
c, w, g = new_codec(), new_world(), new_guide()
read(w, back / "world.st"); read(nn.ModuleDict({"codec": c, "marks": g.marks}), back / "drawing.st")
if not critic and (back / "finish.json").exists():
    undo = np.load(back / "undo.npz")
    w.load_state_dict({k: x + torch.from_numpy(undo[k] * undo[k + "/scale"]) for k, x in w.state_dict().items()})
for name in ("dynamics", "driver", "reader", "tracker", "referee"): read(getattr(g, name), back / f"{name}.st")
Model(c, w, R.sampling, make_opening(c, generated(R.data, R.codec.size), 4, 4), guide=g, game="arena").save(out)

if not critic: RAW["stages"].pop()
(out / "history").mkdir(exist_ok=True)
for name, plan in ({s["name"]: s for s in RAW["stages"]} | {n: RAW["guide"][n] for n in R.guide.stages}).items():
    if not (file := back / f"{name}.json").exists(): print(name, "DID NOT FINISH: the recipe does not describe it"); continue
    ran = json.loads(file.read_text()); shutil.copy(file, out / "history")
    plan["fit"] |= {"steps": ran["fit"]["steps"], "decay": round(ran["fit"]["decay"], 4)}
    if name not in ("dynamics", "driver"): plan["matches"] = ran["matches"]
    if name == "dynamics": RAW["guide"]["matches"] = ran["matches"]
    print(name, plan["fit"]["steps"], "steps,", ran["matches"], "matches,", ran["tokens"], "tokens")
(out / "recipe.json").write_text(json.dumps(RAW, indent=1))
