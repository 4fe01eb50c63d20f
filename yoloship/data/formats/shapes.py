"""The upright boxes that enclose other shapes, and telling a polygon from landmarks."""

import math
from collections.abc import Sequence
from itertools import combinations

Box = tuple[float, float, float, float]  # left, top, right, bottom
_Point = tuple[float, float]

LANDMARK_MARGIN = 0.25  # share of a box's side by which its landmarks may lie outside it
MIN_FITTING_SHARE = 0.9
FEW_VALUES = 12  # a box and four points
ENOUGH_LINES = 10  # this many polygons do not all pass for a box with points in it by chance


def around_points(points: Sequence[Sequence[float]]) -> Box:
    """NaN, which the checks report, unless these are pairs of numbers."""
    if not points or any(len(point) != 2 or math.isnan(sum(point)) for point in points):
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def degrees_in(attribute: object) -> float:
    """0 unless it is a number: users name attributes of their own `rotation` too."""
    try:
        return float(str(attribute))
    except ValueError:
        return 0


def around_rotated(box: Box, degrees: float, ellipse: bool = False) -> Box:
    """Around a box, or the ellipse in it, that is turned about its centre."""
    if not degrees:
        return box
    left, top, right, bottom = box
    x, y, a, b = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    angle = math.radians(degrees) if math.isfinite(degrees) else math.nan
    # Rounded, so that a quarter turn is exact.
    cos, sin = abs(round(math.cos(angle), 15)), abs(round(math.sin(angle), 15))
    if ellipse:
        a, b = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    else:
        a, b = a * cos + b * sin, a * sin + b * cos
    return x - a, y - b, x + a, y + b


def may_be_landmarks(lines: Sequence[Sequence[float]]) -> bool:
    """True if some YOLO lines, less their class, read as boxes with points as well as polygons."""
    if len(set(map(len, lines))) > 1:  # outlines vary in length; landmarks never do
        return False
    if sum(map(_box_holds_points, lines)) < MIN_FITTING_SHARE * len(lines):
        return False
    outlines = [_outline(line) for line in lines]
    if len(lines) >= ENOUGH_LINES and len(lines[0]) <= FEW_VALUES:
        # A few landmarks seldom cross, but neither are they convex, as rotated boxes are.
        return 2 * sum(map(_is_convex, outlines)) <= len(lines)
    return 2 * sum(map(_is_tangled, outlines)) >= len(lines)


def _box_holds_points(values: Sequence[float]) -> bool:
    x, y, width, height, *rest = values
    step = 3 if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1} else 2  # 3: with visibility
    reach = 0.5 + LANDMARK_MARGIN
    return all(
        abs(px - x) <= reach * width and abs(py - y) <= reach * height
        for px, py in zip(rest[::step], rest[1::step], strict=True)
        if px or py  # 0, 0 stands for a hidden point
    )


def _outline(values: Sequence[float]) -> list[_Point]:
    points = list(zip(values[::2], values[1::2], strict=True))
    return [point for index, point in enumerate(points) if point != points[index - 1]]


def _turn(a: _Point, b: _Point, c: _Point) -> float:
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


def _is_convex(points: list[_Point]) -> bool:
    """Triangles do not count: any three points make one."""
    if len(points) < 4:
        return False
    turns = [_turn(points[index - 2], points[index - 1], p) for index, p in enumerate(points)]
    return min(turns) >= 0 or max(turns) <= 0


def _is_tangled(points: list[_Point]) -> bool:
    """True if the outline meets or crosses itself, as one drawn around an object does not."""
    edges = [(points[index - 1], point) for index, point in enumerate(points)]
    return len(set(points)) < max(3, len(points)) or any(
        _turn(a, b, c) * _turn(a, b, d) < 0 and _turn(c, d, a) * _turn(c, d, b) < 0
        for (a, b), (c, d) in combinations(edges, 2)
    )
