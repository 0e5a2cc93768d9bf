# %% [markdown]
# # 8. Kernels
#
# The paper plays its model on a B200, a very large GPU. Could the smaller H100 do it? That turns on
# two numbers: how much arithmetic a step needs, and how many bytes it moves. After this chapter you
# can write a GPU kernel that moves as few as possible, test it without a GPU, and work out the best
# speed that any code could reach.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"

# %%
import os
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from miralib.book import begin

chapter = begin("08_kernels", scale, device, minutes={"smoke": 0.6, "cpu": 0.6})
where = chapter.device if chapter.device.type == "cuda" else torch.device("cpu")
os.environ["TRITON_INTERPRET"] = "0" if where.type == "cuda" else "1"  # read when Triton loads

# %% [markdown]
# A **kernel** is a function that runs on a GPU. We write ours in **Triton**, a language that looks
# like Python. Without a GPU, Triton's **interpreter** runs the same code with NumPy. That is slow,
# but it gives the numbers.

# %%
from miralib.bench.machine import bandwidth, matmul_peak
from miralib.book import roofline
from miralib.book.exercise import Exercise
from miralib.book.plots import chain, lines
from miralib.book.text import say, source, table
from miralib.kernels import hopper, plain
from miralib.kernels.plain import attend, rotate
from miralib.layers.rope import time_angles
from miralib.recipes import load_recipe

if has_triton := find_spec("triton") is not None:
    import triton.language as tl
    from triton import jit
    from triton.language import constexpr

    from miralib.kernels import gpu

    say(f"Kernels run {'on your GPU' if where.type == 'cuda' else 'in the interpreter'}.")
else:
    jit, constexpr = lambda function: function, int  # so that the kernels can still be defined
    say("**Kernels are shown here, but not run.** They need Linux, and `pip install triton`.")


def check(run, wanted):
    """Stop the chapter unless `run()` returns `wanted`."""
    if has_triton:
        torch.testing.assert_close(run(), wanted)
    say("They agree." if has_triton else "*Not run, as Triton is not installed.*")


# %% [markdown]
# ## Why fuse?
#
# In a stream, time attention has one new latent, and looks back at chapter 7's ring. This is called
# **decode attention**. Each token is a **sequence** of its own, with one query for each head.
# PyTorch does it as a row of operations. Each one reads its input from memory, does very little,
# and writes its output back. A **fused** kernel does them all while the numbers are on the chip.

# %%
chain(
    ["QK-norm", "RoPE", "write to\nthe ring", "scores", "softmax", "mix the\nvalues", "gate"],
    "Decode attention. Unfused, every arrow is a trip to memory and back. Fused, none is.",
)
source(plain.ring_attention, plain.split_heads)

# %% [markdown]
# That is our target, the kernel's plain **twin**. Its input `packed` has a row for each sequence:
# all its queries, then its keys, its values, and a gate for each head. We test with awkward sizes,
# because round ones hide mistakes.

# %%
torch.manual_seed(0)
sequences, heads, kv_heads, head, window = 3, 6, 2, 12, 5
sizes = [heads * head, kv_heads * head, kv_heads * head, heads]
packed = torch.randn(sequences, sum(sizes)).to(where)
ring = torch.randn(2, sequences, kv_heads, window, head).to(where)  # keys, then values
registers = torch.randn(2, kv_heads, 1, head).to(where)
gain = 1 + torch.randn(head).to(where) / 4
q = packed[:, : heads * head].unflatten(1, (heads, head)).contiguous()
grid, shape = (sequences, heads), {"HEAD": head, "BLOCK": 16}


def at(position):
    """RoPE's cos and sin for a latent, and its position as a tensor."""
    angles = time_angles(position, 1, rate=10, head=head)[0].to(where)
    return angles.cos(), angles.sin(), torch.tensor(position, device=where)


# %% [markdown]
# ## Step 1: programs, addresses and masks
#
# A kernel is run many times at once. Each run is a **program**, and knows only its place in a
# **grid**. Ours has a program for each head of each sequence. A tensor arrives as the address of
# its first number, so the program works out where its own head starts. Then it loads a **block** of
# numbers. A block's length must be a power of two, so a **mask** turns off the spare places.
# Arguments marked `constexpr` are fixed when the kernel is compiled.
#
# We begin with QK-norm, $\hat x = x / \sqrt{\operatorname{mean}(x^2) + \epsilon}$.

# %%
@jit
def norm_kernel(out, x, HEAD: constexpr, BLOCK: constexpr):
    start = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * HEAD
    channel = tl.arange(0, BLOCK)
    own = tl.load(x + start + channel, mask=channel < HEAD, other=0.0)
    size = tl.rsqrt(tl.sum(own * own) / HEAD + 1e-6)
    tl.store(out + start + channel, own * size, mask=channel < HEAD)


def launch(kernel, *given, **constants):
    """Run a kernel over the grid, and return what it wrote: [sequences, heads, head]."""
    out = torch.empty_like(q)
    with torch.cuda.device_of(out):  # where there are several GPUs, use the tensor's
        kernel[grid](out, *given, **shape, **constants)
    return out


check(lambda: launch(norm_kernel, q), F.rms_norm(q, (head,), eps=1e-6))


# %% [markdown]
# ## Step 2: RoPE
#
# RoPE turns channel $i$ together with its partner, half a head away:
#
# $$(a, b) \mapsto (a \cos\theta - b \sin\theta,\; b \cos\theta + a \sin\theta).$$
#
# A block cannot be sliced. But we may load from any addresses, so we load the head a second time
# with its halves swapped. That load finds the numbers in the chip's cache. Queries have a learned
# gain and keys have none, so the gain is optional.

# %%
@jit
def norm_and_turn(x, gain, cos, sin, HEAD: constexpr, BLOCK: constexpr):
    channel = tl.arange(0, BLOCK)
    real, partner, pair = channel < HEAD, (channel + HEAD // 2) % HEAD, channel % (HEAD // 2)
    own, other = tl.load(x + channel, real, 0.0), tl.load(x + partner, real, 0.0)
    size = tl.rsqrt(tl.sum(own * own) / HEAD + 1e-6)
    if gain is not None:
        own *= tl.load(gain + channel, real, 0.0)
        other *= tl.load(gain + partner, real, 0.0)
    other = tl.where(channel < HEAD // 2, -other, other)
    return size * (own * tl.load(cos + pair) + other * tl.load(sin + pair))


@jit
def turn_kernel(out, x, gain, cos, sin, HEAD: constexpr, BLOCK: constexpr):
    start = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * HEAD
    channel = tl.arange(0, BLOCK)
    turned = norm_and_turn(x + start, gain, cos, sin, HEAD, BLOCK)
    tl.store(out + start + channel, turned, channel < HEAD)


cos, sin, _ = at(7)
wanted = rotate(F.rms_norm(q, (head,), eps=1e-6) * gain, cos, sin)
check(lambda: launch(turn_kernel, q, gain, cos, sin), wanted)

# %% [markdown]
# ## Step 3: a softmax that never looks back
#
# Attention is a mean of the values $u_j$, with weights $e^{s_j}$ for scores $s_j$. Lest they
# overflow, a softmax first subtracts the top score $m$. That seems to need all scores at once. The
# **online softmax** keeps just the top score so far, the total weight $\ell$ and the weighted sum
# $y$. When a higher score turns up, what came before fades:
#
# $$m' = \max(m, s), \qquad \ell' = \ell\, e^{m - m'} + e^{s - m'}, \qquad
# y' = y\, e^{m - m'} + u\, e^{s - m'}.$$
#
# This works because $e^{s_j - m}\, e^{m - m'} = e^{s_j - m'}$. So after every key, $\ell$ is the
# sum of $e^{s_j - m}$ over the keys so far, and $y$ is the sum of $u_j\, e^{s_j - m}$. In
# $y / \ell$ the common factor $e^{-m}$ cancels, which leaves the attention exactly.

# %%
s = torch.tensor([0.0, -1.0, 1.0, 0.5, 2.5, 0.0, 1.5, -0.5])
top_so_far = s.cummax(0).values
lines(
    {f"key {j}": (range(j, len(s)), (s[j] - top_so_far[j:]).exp()) for j in (0, 2, 4)},
    "keys folded in, counted from 0",
    "weight in the running sum",
    "Keys 0, 2 and 4 each set a new top score. Each enters at 1, and fades the earlier ones.",
)


# %% [markdown]
# So one loop over the ring is enough. Early in a match some slots are still empty, and they get a
# score of $-\infty$. The position comes in as a tensor, and the kernel loads it. That keeps the
# launch the same at every step, so a **CUDA graph** can record it once and replay it cheaply.

# %%
@jit
def fold(score, v, top, total, y):
    new_top = tl.maximum(top, score)
    fade, weight = tl.exp(top - new_top), tl.exp(score - new_top)
    return new_top, total * fade + weight, y * fade + weight * v


@jit
def attend_kernel(
    out, q, keys, values, position,
    GROUP: constexpr, WINDOW: constexpr, HEAD: constexpr, BLOCK: constexpr,
):  # fmt: skip
    row, channel = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, BLOCK)
    real, now = channel < HEAD, tl.load(position)
    query = tl.load(q + row * HEAD + channel, real, 0.0) * HEAD**-0.5
    slots = row // GROUP * WINDOW * HEAD + channel  # a group of query heads shares one ring
    top, total, y = -float("inf"), 0.0, tl.zeros((BLOCK,), tl.float32)
    for slot in range(WINDOW):
        score = tl.sum(query * tl.load(keys + slots + slot * HEAD, real, 0.0))
        score = tl.where(slot <= now, score, -float("inf"))
        top, total, y = fold(score, tl.load(values + slots + slot * HEAD, real, 0.0), top, total, y)
    tl.store(out + row * HEAD + channel, y / total, real)


shape_of_ring = {"GROUP": heads // kv_heads, "WINDOW": window}
wanted = attend(q[:, :, None], *ring[..., :3, :], mask=None)[:, :, 0]  # latents 0, 1 and 2
check(lambda: launch(attend_kernel, q, *ring, at(2)[2], **shape_of_ring), wanted)


# %% [markdown]
# ## Step 4: all in one
#
# What is left is the write to the ring, the register and the gate. The write hides a trap. Programs
# run in any order, and those of a group share a ring. If one wrote the new key and the others read
# it, they might read too soon. This is a **race**, and the interpreter cannot show it, as it runs
# programs one after another. So every program works out the new key for itself and starts its
# softmax there. One of them writes the slot, and none reads it.

# %%
@jit
def decode_kernel(
    out, packed, keys, values, registers, gain, cos, sin, position,
    GROUP: constexpr, WINDOW: constexpr, HEAD: constexpr, BLOCK: constexpr,
):  # fmt: skip
    sequence, h, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    kv, kv_heads, channel = h // GROUP, heads // GROUP, tl.arange(0, BLOCK)
    token = packed + sequence * ((heads + 2 * kv_heads) * HEAD + heads)
    slots = (sequence * kv_heads + kv) * WINDOW * HEAD + channel
    real, now = channel < HEAD, tl.load(position)

    query = norm_and_turn(token + h * HEAD, gain, cos, sin, HEAD, BLOCK) * HEAD**-0.5
    k = norm_and_turn(token + (heads + kv) * HEAD, None, cos, sin, HEAD, BLOCK)
    v = tl.load(token + (heads + kv_heads + kv) * HEAD + channel, real, 0.0)
    tl.store(keys + slots + now % WINDOW * HEAD, k, real & (h % GROUP == 0))
    tl.store(values + slots + now % WINDOW * HEAD, v, real & (h % GROUP == 0))
    top, total, y = tl.sum(query * k), 1.0, v

    k = tl.load(registers + kv * HEAD + channel, real, 0.0)  # we have one register
    v = tl.load(registers + (kv_heads + kv) * HEAD + channel, real, 0.0)
    top, total, y = fold(tl.sum(query * k), v, top, total, y)
    for slot in range(WINDOW):
        seen = (slot <= now) & (slot != now % WINDOW)
        k = tl.load(keys + slots + slot * HEAD, real & seen, 0.0)
        v = tl.load(values + slots + slot * HEAD, real & seen, 0.0)
        top, total, y = fold(tl.where(seen, tl.sum(query * k), -float("inf")), v, top, total, y)

    gate = tl.sigmoid(tl.load(token + (heads + 2 * kv_heads) * HEAD + h))
    tl.store(out + (sequence * heads + h) * HEAD + channel, gate * y / total, real)


# %% [markdown]
# It must give the twin's result and leave the twin's ring: while the ring fills, after it has
# wrapped, and a million latents into a match. So must the library's own kernel.

# %%
def ours(packed, ring, *rest):
    return launch(decode_kernel, packed, *ring, *rest, **shape_of_ring).flatten(1)


@cache
def play(attention):
    """The results at several positions, and the ring that they leave."""
    memory, positions = ring.clone(), (0, 2, window + 1, 1_000_000)
    return [attention(packed, memory, registers, gain, *at(n)) for n in positions], memory


check(lambda: play(ours), play(plain.ring_attention))
if has_triton:
    check(lambda: play(ours), play(gpu.ring_attention))

# %% [markdown]
# ## The library's kernel
#
# The library's kernel is this one with larger blocks. A program takes several rings, each with its
# whole group of queries, so a key is fetched once and not once for each query. It asks for slots
# before it needs them, counts addresses in 64 bits, and takes 16-bit numbers. Beside it in
# `miralib/kernels/gpu.py` are two simpler kernels: AdaLN and SwiGLU.
#
# Triton can compile for a GPU that is not there, and the machine code tells us something. A program
# runs on **warps** of 32 threads. A thread has at most 255 hardware registers, no relation of
# attention's. Whatever does not fit is **spilled** to memory, which would undo the fusing.

# %%
if has_triton:
    source(gpu.ring_attention_kernel.fn)
    table(
        ["The paper's shapes, for an H100", "Programs", "Warps", "Registers", "Bytes spilled"],
        [(name, b.programs, b.warps, b.registers, b.spilled) for name, b in hopper.build().items()],
    )
else:
    say("*Not compiled, as Triton is not installed.*")

# %% [markdown]
# ## The roofline
#
# A machine has a peak rate of arithmetic $F$, in floating-point operations (FLOP) a second, and a
# **bandwidth** $B$, in bytes a second. Work of $f$ operations that moves $b$ bytes takes at least
#
# $$t = \max(f / F,\; b / B).$$
#
# Its **arithmetic intensity** is $f / b$. Plot the best rate $f / t$ against that, and you get a
# roof: a slope where memory is the limit, then a flat part. They meet at the **ridge**, $F / B$. We
# count $f$ and $b$ from shapes, and measure $F$ and $B$ on your machine.

# %%
source(roofline.decode_attention)
shipped, paper = load_recipe("shipped"), load_recipe("paper")
here = roofline.Roof(matmul_peak(chapter.device, torch.float32), bandwidth(chapter.device))


def work(recipe, size):
    """One pass of the world model, in numbers of `size` bytes."""
    cfg, tokens = recipe.world.stack, roofline.world_tokens(recipe.world, recipe.codec)
    costs = roofline.one_pass(cfg, 1, tokens, size)
    return {
        "decode attention, unfused": roofline.decode_attention(cfg, tokens, size, fused=False),
        "decode attention, fused": roofline.decode_attention(cfg, tokens, size),
    } | {kind: costs[kind] for kind in ("AdaLN", "SwiGLU", "matrix products")}


small, large = work(shipped, size=4), work(paper, size=2)
h100 = roofline.H100
roofline.rooflines(
    {
        "The shipped model in fp32\nRoof: measured on this machine": (here, small),
        "The paper's model in bf16\nRoof: NVIDIA's figures for the H100 SXM": (h100, large),
    },
    "Each mark is the best rate that its work could reach, and not a timing. Fusing moves decode "
    "attention up the slope. The paper's matrix products are past the ridge.",
)
saved = large["decode attention, unfused"].moved / large["decode attention, fused"].moved
say(
    f"This machine reached {here.peak / 1e9:,.0f} GFLOP/s and {here.bandwidth / 1e9:,.0f} GB/s. "
    f"NVIDIA gives the H100 {h100.peak / 1e12:.0f} TFLOP/s and "
    f"{h100.bandwidth / 1e12:.2f} TB/s. At the paper's shapes, unfused decode attention "
    f"moves {saved:.1f} times the bytes of the fused kernel."
)

# %% [markdown]
# ## Could an H100 play the paper's model?
#
# A step makes two frames, so at 20 frames a second it has 100 ms. The paper's takes about 70 ms,
# and we ask the same of an H100. Put every part of a step on the roof, and add up the times.

# %%
target, steps = 70, paper.sampling.steps
costs = roofline.one_step(paper.world, paper.codec, steps, size=2)
ms = {kind: 1000 * h100.seconds(cost) for kind, cost in costs.items()}
table(
    ["Work in one step", "TFLOP", "GB moved", "FLOP a byte", "ms on the H100's roof"],
    [
        (
            kind,
            f"{c.flops / 1e12:.3f}",
            f"{c.moved / 1e9:.1f}",
            f"{c.intensity:.1f}",
            f"{ms[kind]:.1f}",
        )
        for kind, c in costs.items()
    ],
)
floor, products = sum(ms.values()), ms["matrix products"]
say(
    f"With {steps} passes to draw, one to remember and one of the decoder, the sum is "
    f"**{floor:.0f} ms**, of which matrix products take {products:.0f}. So the roofline "
    f"{'allows' if floor < target else 'rules out'} {target} ms. For that, a step must run at "
    f"{floor / target:.0%} of the roof throughout. Even with all else on the roof, the products "
    f"need {products / (target - floor + products):.0%} of NVIDIA's peak. Real time, 100 ms, needs "
    f"{floor / 100:.0%} of the roof."
)

# %% [markdown]
# ## What this means, and what it does not show
#
# A step is mostly matrix products, and no kernel of ours makes those faster. The rest is almost no
# arithmetic, but it waits for memory, and the target leaves little room for waiting. Fusing keeps
# that rest small. A large gain must come from fewer passes, or from numbers with fewer bits.
#
# These kernels pass their tests on an H100, but **no H100 figure here is a measurement**.
# [Figures](../docs/figures.md#on-an-h100) has a measured step, at over twice this time. The
# interpreter shows that the arithmetic is right, and the compiler that the code fits the chip. A
# real GPU stays below its published peak, and each launch takes time that the roofline ignores. It
# can err the other way too: we count every byte as a trip to main memory, though small tensors stay
# in a cache. For the shipped model most do, so its marks on the slope are too low.
#
# ## Exercises
#
# **1. Join two softmaxes.** For a long window, two programs could take half of the keys each. Each
# ends with its own `(top, total, y)`. Return the attention over all keys.

# %%
torch.manual_seed(0)
scores, values = torch.tensor([[100], [102]]) + torch.randn(2, 6), torch.randn(2, 6, 4)
halves = [
    (half.max(), (half - half.max()).exp().sum(), (half - half.max()).exp() @ v)
    for half, v in zip(scores, values, strict=True)
]
whole = scores.flatten().softmax(0) @ values.flatten(0, 1)
_, totals, sums = map(torch.stack, zip(*halves, strict=True))
join = Exercise(
    *halves,
    expect=whole,
    hint="look at what `fold` does when a higher score turns up.",
    mistakes={
        "each half has subtracted its own top score. Fade both to the same top before you add.": (
            sums.sum(0) / totals.sum()
        ),
        "the halves do not count equally. The one with higher scores has more of the weight.": (
            (sums / totals[:, None]).mean(0)
        ),
        "the exponential of a top score overflows. Use only differences between the tops.": (
            lambda found: found.isnan().any()
        ),
    },
)


@join.check
def my_join(first, second):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@join.solution
def solved_join(first, second):
    (top_a, total_a, y_a), (top_b, total_b, y_b) = first, second
    top = max(top_a, top_b)
    a, b = (top_a - top).exp(), (top_b - top).exp()
    return (a * y_a + b * y_b) / (a * total_a + b * total_b)


# %% [markdown]
# **2. Reach the ridge.** A product of `[n, width]` tokens with `[width, width]` weights does
# $2 n \cdot \text{width}^2$ operations. It moves its input, its weights and its output once, at two
# bytes a number. Return the fewest tokens for which its intensity is at least `ridge`.

# %%
width, ridge = paper.world.stack.width, h100.peak / h100.bandwidth


def fewest(size):
    counts = range(1, width)
    return next(n for n in counts if roofline.product(n, width, width, size).intensity >= ridge)


tokens = Exercise(
    width,
    ridge,
    expect=fewest(size=2),
    hint="write the intensity as a function of n, and solve for n.",
    mistakes={
        "that falls just short of the ridge. Round up to a whole token.": (
            lambda n: fewest(size=2) - 1 <= n < fewest(size=2)
        ),
        "a number takes two bytes.": fewest(size=1),
        "the input and the output are moved too, and not only the weights.": (
            lambda n: abs(n - ridge) < 1
        ),
    },
)


@tokens.check
def my_tokens(width, ridge):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@tokens.solution
def solved_tokens(width, ridge):
    return -(-ridge * width // (width - 2 * ridge))


# %% [markdown]
# **3. A kernel of your own.** Write a kernel for the softmax of each row of `x` `[rows, LENGTH]`.
# It has one program for each row. A row is longer than a block and no multiple of it, and you may
# load only `BLOCK` numbers at a time. Read the row at most twice. Some rows hold very large scores.
# `tl.max` gives the largest number of a block. This exercise needs Triton.

# %%
torch.manual_seed(0)
rows = (torch.randn(3, 21) + torch.linspace(0, 3, 21) + torch.tensor([[-3], [0], [200]])).to(where)
right = rows.softmax(1)


def on_rows(kernel, x):
    """Run `kernel` with a program for each row. A spare row takes any access just past the end."""
    x, out = F.pad(x, (0, 0, 0, 1)), x.new_zeros(len(x) + 1, x.shape[1])
    with torch.cuda.device_of(out):
        kernel[(len(x) - 1,)](out, x, LENGTH=x.shape[1], BLOCK=8)
    return out[:-1]


long_rows = Exercise(
    rows,
    expect=right,
    hint="you cannot write any weight until you know the row's top score and its total.",
    mistakes={
        "the spare places of the last block count as scores of 0. Which score has no weight?": (
            F.pad(rows, (0, 3)).softmax(1)[:, :-3]
        ),
        "the exponential of a large score overflows. Subtract the top score first.": (
            lambda found: found[:2].allclose(right[:2], atol=1e-4) and found[2].isnan().any()
        ),
        "the weights are in proportion, but add up to less than 1. When a block raises the "
        "top score, the total so far must fade.": (
            lambda found: F.normalize(found, p=1).allclose(right, atol=1e-4)
            and (found.sum(1) < 0.99).all()
        ),
    },
)


@jit
def my_kernel(out, x, LENGTH: constexpr, BLOCK: constexpr): ...


@long_rows.check
def my_softmax(x):
    return ...  # once the kernel is written: on_rows(my_kernel, x)


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@jit
def solved_kernel(out, x, LENGTH: constexpr, BLOCK: constexpr):
    row, top, total = tl.program_id(0) * LENGTH, -float("inf"), 0.0
    for start in range(0, LENGTH, BLOCK):  # the online softmax, a block at a time
        place = start + tl.arange(0, BLOCK)
        s = tl.load(x + row + place, place < LENGTH, -float("inf"))
        new_top = tl.maximum(top, tl.max(s))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(s - new_top))
        top = new_top
    for start in range(0, LENGTH, BLOCK):
        place = start + tl.arange(0, BLOCK)
        s = tl.load(x + row + place, place < LENGTH, -float("inf"))
        tl.store(out + row + place, tl.exp(s - top) / total, place < LENGTH)


if has_triton:
    long_rows.solution(lambda x: on_rows(solved_kernel, x))
