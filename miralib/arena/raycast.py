"""A ray caster in Numba: the arena from its textures, then a list of simple shapes."""

import math

import numpy as np
from numba import njit

from miralib.arena.field import (
    CORNER,
    GOAL_DEPTH,
    GOAL_HALF_WIDTH,
    GOAL_HEIGHT,
    HALF_LENGTH,
    HALF_WIDTH,
)
from miralib.arena.looks import FLOOR_HALF, TEXEL, WALL_TOP

# A shape is a row: kind, label, opacity, colour [3], half size [3], centre [3], axes [9].
BOX, BALL, GLOW = 0, 1, 2
FOCAL = 0.46  # in picture widths: 95 degrees from side to side
FAR = 1e9
DIAGONAL = HALF_WIDTH + HALF_LENGTH - CORNER
fast = njit(cache=True, fastmath=True, nogil=True, error_model="numpy")


@fast
def _wall(
    ox: float, oy: float, oz: float, dx: float, dy: float, dz: float
) -> tuple[float, int, float, bool]:
    """Where a ray leaves the arena: the distance, the wall, its shade, and whether it is a net.

    A wall that the camera has backed through is behind the ray, and is not drawn.
    """
    sx, sy = math.copysign(1.0, dx), math.copysign(1.0, dy)
    per_x, per_y = 1 / (abs(dx) + 1e-9), 1 / (abs(dy) + 1e-9)
    end, side = (HALF_LENGTH - sy * oy) * per_y, (HALF_WIDTH - sx * ox) * per_x
    t, wall = FAR, 0
    if end > 0 or abs(ox) < GOAL_HALF_WIDTH:
        t, wall = max(end, 0.0), int(dy > 0)
    if 0 < side < t:
        t, wall = side, 2 + int(dx > 0)
    cx, cy = math.copysign(1.0, ox + t * dx), math.copysign(1.0, oy + t * dy)
    closing, gap = cx * dx + cy * dy, DIAGONAL - cx * ox - cy * oy
    if 0 < gap < t * closing:
        return gap / closing, 2 + int(cx > 0), 0.85, False
    if wall < 2 and abs(ox + t * dx) < GOAL_HALF_WIDTH and oz + t * dz < GOAL_HEIGHT:
        back = (HALF_LENGTH + GOAL_DEPTH - sy * oy) * per_y
        side = (GOAL_HALF_WIDTH - sx * ox) * per_x
        return min(back, side), wall, 1.0 if back < side else 1.35, True
    return t, wall, 1.0, False


@fast
def _scenery(
    camera: np.ndarray,
    floor: np.ndarray,
    walls: np.ndarray,
    colours: np.ndarray,
    picture: np.ndarray,
    depth: np.ndarray,
) -> None:
    """Fill `picture` [H, W, 3] and `depth` [H, W] for `camera` [4, 3]: eye, forward, right, up."""
    height, width = depth.shape
    ox, oy, oz = camera[0, 0], camera[0, 1], camera[0, 2]
    last = floor.shape[0] - 1
    for row in range(height):
        v = (height / 2 - row - 0.5) / (FOCAL * width)
        dz = camera[1, 2] + v * camera[3, 2]  # cameras never roll
        to_floor = -oz / dz if dz < 0 else FAR
        up = min(max(2.2 * dz, 0.0), 1.0)
        for column in range(width):
            u = (column + 0.5 - width / 2) / (FOCAL * width)
            dx = camera[1, 0] + u * camera[2, 0] + v * camera[3, 0]
            dy = camera[1, 1] + u * camera[2, 1] + v * camera[3, 1]
            x, y = abs(ox + to_floor * dx), abs(oy + to_floor * dy)
            if x < HALF_WIDTH and y < HALF_LENGTH and x + y < DIAGONAL:
                t, wall, shade, net = FAR, 0, 1.0, False  # it lands on the pitch
            else:
                t, wall, shade, net = _wall(ox, oy, oz, dx, dy, dz)
            if to_floor < t:
                t = to_floor
                i = int(min(max((oy + t * dy + FLOOR_HALF) / TEXEL, 0), last))
                j = int(min(max((ox + t * dx + FLOOR_HALF) / TEXEL, 0), last))
                for c in range(3):
                    picture[row, column, c] = floor[i, j, c]
            elif net:
                for c in range(3):
                    picture[row, column, c] = shade * colours[2 + wall, c]
            else:
                along = ox + t * dx if wall < 2 else oy + t * dy
                i = int(min(max(oz + t * dz, 0), WALL_TOP - 1) / TEXEL)
                j = int(min(max((along + FLOOR_HALF) / TEXEL, 0), last))
                if t < FAR and walls[wall, i, j, 3]:
                    for c in range(3):
                        picture[row, column, c] = shade * walls[wall, i, j, c]
                else:
                    for c in range(3):
                        picture[row, column, c] = colours[0, c] * (1 - up) + colours[1, c] * up
            depth[row, column] = t


@fast
def _span(offset: float, ahead: float, radius: float, focal: float, size: int) -> tuple[int, int]:
    """The pixels along one axis that a sphere can cover."""
    near, far = max(ahead - radius, 1e-3), max(ahead + radius, 1e-3)
    low = min((offset - radius) / near, (offset - radius) / far)
    high = max((offset + radius) / near, (offset + radius) / far)
    first, last = size / 2 + focal * low, size / 2 + focal * high + 1
    return int(min(max(first, 0), size)), int(min(max(last, 0), size))


@fast
def _along(way: tuple[float, float, float], camera: np.ndarray, axis: int) -> float:
    return way[0] * camera[axis, 0] + way[1] * camera[axis, 1] + way[2] * camera[axis, 2]


@fast
def _slab(origin: float, direction: float) -> tuple[float, float]:
    """When a ray enters and leaves the space between -1 and 1."""
    sign, rate = math.copysign(1.0, direction), 1 / (abs(direction) + 1e-12)
    return (-1 - sign * origin) * rate, (1 - sign * origin) * rate


@fast
def _shape(
    camera: np.ndarray, shape: np.ndarray, picture: np.ndarray, depth: np.ndarray, mask: np.ndarray
) -> None:
    """Draw one shape. Rays are cast in its own frame, where it is a unit cube or sphere."""
    height, width = depth.shape
    kind, focal = shape[0], FOCAL * width
    p, q, r = shape[6], shape[7], shape[8]
    radius = math.sqrt(p * p + q * q + r * r) if kind == BOX else max(p, q, r)
    way = (shape[9] - camera[0, 0], shape[10] - camera[0, 1], shape[11] - camera[0, 2])
    ahead, right, up = _along(way, camera, 1), _along(way, camera, 2), _along(way, camera, 3)
    if ahead < -radius or abs(right) > (ahead + radius) * 0.5 / FOCAL + radius:
        return
    local = np.zeros((4, 3))
    for axis in range(3):
        for c in range(3):
            scaled = shape[12 + 3 * axis + c] / shape[6 + axis]
            local[0, axis] -= way[c] * scaled
            for k in range(1, 4):
                local[k, axis] += camera[k, c] * scaled
    ox, oy, oz = local[0, 0], local[0, 1], local[0, 2]
    top, bottom = _span(-up, ahead, radius, focal, height)
    left, stop = _span(right, ahead, radius, focal, width)
    for row in range(top, bottom):
        v = (height / 2 - row - 0.5) / focal
        for column in range(left, stop):
            u = (column + 0.5 - width / 2) / focal
            dx = local[1, 0] + u * local[2, 0] + v * local[3, 0]
            dy = local[1, 1] + u * local[2, 1] + v * local[3, 1]
            dz = local[1, 2] + u * local[2, 2] + v * local[3, 2]
            opacity, light = 1.0, 1.0
            if kind == BOX:
                (tx, lx), (ty, ly), (tz, lz) = _slab(ox, dx), _slab(oy, dy), _slab(oz, dz)
                t = max(tx, ty, tz)
                if t > min(lx, ly, lz):
                    continue
                face, d = (12, dx) if t == tx else (15, dy) if t == ty else (18, dz)
                light = 0.84 - math.copysign(1.0, d) * (0.16 * shape[face + 2] + 0.05 * shape[face])
            else:
                a, b = dx * dx + dy * dy + dz * dz, ox * dx + oy * dy + oz * dz
                inside = 1 - (ox * ox + oy * oy + oz * oz - b * b / a)
                if inside <= 0:
                    continue
                t = -b / a - math.sqrt(inside / a)
                if kind == GLOW:
                    opacity = shape[2] * min(2 * inside, 1.0)
                    t = max(t, 1.0) if b < 0 else t
                else:
                    x, y, z = ox + t * dx, oy + t * dy, oz + t * dz
                    light = 0.9 + 0.1 * (x * shape[14] + y * shape[17] + z * shape[20])
                    if max(abs(x), abs(y), abs(z)) > 0.93:
                        light *= 0.72  # six patches, which show the spin
            if 0 < t < depth[row, column]:
                for c in range(3):
                    old = picture[row, column, c]
                    picture[row, column, c] = old + opacity * (light * shape[3 + c] - old)
                if kind != GLOW:
                    depth[row, column], mask[row, column] = t, shape[1]


@fast
def cast(
    cameras: np.ndarray,
    shapes: np.ndarray,
    floor: np.ndarray,
    walls: np.ndarray,
    colours: np.ndarray,
    height: int,
    width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Views [P, H, W, 3] and labels [P, H, W] from `cameras` [P, 4, 3], at four rays a pixel.

    `shapes` [N, 21] are drawn in order, so glows come last. A pixel takes an object's label when
    at least two of its rays hit that object.
    """
    views = np.empty((len(cameras), height, width, 3), np.uint8)
    labels = np.zeros((len(cameras), height, width), np.uint8)
    picture = np.empty((2 * height, 2 * width, 3), np.float32)
    depth = np.empty((2 * height, 2 * width), np.float32)
    for view in range(len(cameras)):
        mask = np.zeros(depth.shape, np.uint8)
        _scenery(cameras[view], floor, walls, colours, picture, depth)
        for shape in shapes:
            _shape(cameras[view], shape, picture, depth, mask)
        for row in range(height):
            for column in range(width):
                i, j = 2 * row, 2 * column
                for c in range(3):
                    total = picture[i, j, c] + picture[i, j + 1, c]
                    total += picture[i + 1, j, c] + picture[i + 1, j + 1, c]
                    views[view, row, column, c] = min(total / 4 + 0.5, 255.0)
                p, q, r, s = mask[i, j], mask[i, j + 1], mask[i + 1, j], mask[i + 1, j + 1]
                if p and (p == q or p == r or p == s):
                    labels[view, row, column] = p
                elif q and (q == r or q == s):
                    labels[view, row, column] = q
                elif r == s:
                    labels[view, row, column] = r
    return views, labels
