"""assemble.py OUT FOLDER...: later folders' parts win; missing guide parts are the released ones."""
import os,sys; os.environ.setdefault("RECIPE","/tmp/team/jobs/arena2/recipe.json"); sys.path.insert(0,"/tmp/team/jobs/arena2")
from lib import *
from miralib.model import Model
from miralib.recipes.matches import make_opening
def part(*names):
    for d in sys.argv[:1:-1]:
        for n in names:
            if (p:=Path(d)/f"{n}.st").exists(): print(p); return p
c,w,g=new_codec(),new_world(),new_guide()
read(w,part("finish","main","early")); read(nn.ModuleDict({"codec":c,"marks":g.marks}),part("drawing"))
for n in ("dynamics","driver","reader","tracker","referee"):
    if p:=part(n): read(getattr(g,n),p)
    else: print("MISSING",n)
Model(c,w,R.sampling,make_opening(c,generated(R.data,R.codec.size),4,4),guide=g,game="arena").save(sys.argv[1])
