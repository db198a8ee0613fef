"""One element of the light nodes that warp pictures."""

import math
from collections.abc import Callable

from anygpu.graph import Node, ir, is_one
from anygpu.graph.expr import Dim, Expr, Shape, apply, as_dim, as_expr, clamp_index, const, convert, intern, less

_Load = Callable[[Node, Shape], Expr]


def sample(node: Node, index: Shape, load: _Load) -> Expr:
    images, which, points, fill = node.inputs
    batch, height, width, _ = images.shape
    picture = clamp_index(as_dim(load(which, index[:1])), batch)
    filling = load(fill, (0 if is_one(fill.size) else index[3],))
    place = [0 if is_one(size) else position for position, size in zip(index[:3], points.shape)]
    (y, down), (x, across) = (_whole_and_part(load(points, (*place, axis))) for axis in range(2))

    def pixel(lower: Expr, further: Expr) -> Expr:
        row, column = as_dim(apply("add", y, lower)), as_dim(apply("add", x, further))
        value = load(images, (picture, clamp_index(row, height), clamp_index(column, width), index[3]))
        return apply("where", apply("and", _within(row, height), _within(column, width)), value, filling)

    if ir.Sample.of(node).method == "nearest":
        return pixel(*(convert(apply("less_equal", _number(0.5), part), "i32") for part in (down, across)))
    first, second = as_expr(0), as_expr(1)
    upper, lower = (_between(pixel(row, first), pixel(row, second), across) for row in (first, second))
    return _between(upper, lower, down)


def rotation(node: Node, index: Shape, load: _Load) -> Expr:
    """Both coordinates follow one formula, if the axes change places and the sine its sign."""
    is_y = less(index[3], 1)
    y, x = (convert(as_expr(position), "f32") for position in index[1:3])
    pivot_y, pivot_x = map(_pivot_terms, ir.Rotation.of(node).pivot)
    cos, sin = ([load(node.inputs[0], (row, term)) for term in (0, 1, 3)] for row in range(2))
    for terms in (cos, sin):
        terms[2] = apply("multiply", terms[2], _number(2.0**52))
    for_y = [y, x, pivot_y, pivot_x, _call("vec3f", *cos), _call("vec3f", *(apply("negative", term) for term in sin))]
    for_x = [x, y, pivot_x, pivot_y, _call("vec3f", *cos), _call("vec3f", *sin)]
    return _call("turned", *(apply("where", is_y, a, b) for a, b in zip(for_y, for_x)))


def _pivot_terms(pivot: float) -> Expr:
    coarse = round(2 * pivot) / 2
    return _call("vec3f", *map(_number, (coarse, pivot - coarse, math.remainder(pivot * 2.0**52, 65536))))


def _whole_and_part(coordinate: Expr) -> tuple[Expr, Expr]:
    near = apply("less", apply("abs", coordinate), _number(2**24))
    usable = apply("and", near, apply("not", apply("isnan", coordinate)))
    coordinate = apply("where", usable, coordinate, _number(-2))
    whole = apply("floor", coordinate)
    return convert(whole, "i32"), apply("subtract", coordinate, whole)


def _within(position: Dim, size: Dim) -> Expr:
    return apply("and", less(-1, position), less(position, size))


def _between(a: Expr, b: Expr, part: Expr) -> Expr:
    """b has no say where its weight is 0, even if it is infinite."""
    mixed = apply("add", a, apply("multiply", apply("subtract", b, a), part))
    return apply("where", apply("less", _number(0), part), mixed, a)


def _number(value: float) -> Expr:
    return const(value, "f32")


def _call(function: str, *arguments: Expr) -> Expr:
    return intern("call", "f32", arguments, function)
