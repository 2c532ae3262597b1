"""The two pixel kernels that are faster than OpenCV: axis-aligned resampling into planes, and HSV adjustment.

Each processes many images in one call, so a thread acquires the GIL a few times per batch instead of once per tile.
The inner loops are written for LLVM's vectorizer, and the casts keep the vector lanes narrow.
"""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint16 as u16

from oblong.array_types import Array
from oblong.jit import compile_kernel

type _Intrinsic = tuple[Signature, Callable[..., object]]
type _ColorGains = tuple[bool, bool, tuple[f32, f32, f32, f32]]


@intrinsic
def _cast_to_pointer(_context: object, _address: object) -> _Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint8)(types.int64), generate


@intrinsic
def _copy_8_bytes(_context: object, _source: object, _target: object) -> _Intrinsic:
    """Copy between two unaligned addresses, with one load and one store."""

    def generate(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: list[ir.Value]) -> None:
        source, target = (builder.inttoptr(address, ir.IntType(64).as_pointer()) for address in args)
        builder.store(builder.load(source, align=1), target, align=1)

    return types.void(types.int64, types.int64), generate


@intrinsic
def _prefetch_address(_context: object, _address: object) -> _Intrinsic:
    """Start loading a cache line. An invalid address is safe."""

    def generate(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: list[ir.Value]) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        builder.call(function, [builder.inttoptr(args[0], pointer), int32(0), int32(3), int32(1)])

    return types.void(types.int64), generate


@compile_kernel
def _prefetch_bytes(address: int, length: int) -> None:
    for offset in range(0, length, 64):
        _prefetch_address(address + offset)  # type: ignore[call-arg]


@compile_kernel
def _view_bytes(address: int, length: int) -> Array:
    """Return memory as an array. Unlike a slice, it has no atomic reference count."""
    return carray(_cast_to_pointer(address), length)  # type: ignore[call-arg]


@compile_kernel
def render_axis_aligned(
    out: Array,
    layers: Array,
    addresses: Array,
    sizes: Array,
    matrices: Array,
    rectangles: Array,
    fill: Array,
    hsv_gains: Array,
) -> None:
    """Resample T images bilinearly into the C-contiguous (L, 3, H, W) uint8 array `out`, and adjust their colors.

    Each row is adjusted while it is in the L1 cache, so that the batch passes through main memory only once.

    Args:
        layers: (T,) index into `out`, ascending.
        addresses, sizes: (T,) address and (T, 2) size of C-contiguous RGB images, which the caller keeps alive.
        matrices: (T, 3, 3) transforms from image pixels to canvas pixels.
        rectangles: (T, 4) canvas pixels to write, as x1, y1, x2, y2.
        fill: (3,) color of all other pixels, before the adjustment.
        hsv_gains: (L, 4), as for `adjust_colors`.
    """
    stop = 0
    for layer in range(len(out)):
        start = stop
        while stop < len(layers) and layers[stop] == layer:
            stop += 1
        adjusted_fill, gains = fill.copy(), _convert_gains(hsv_gains[layer], 255.0)
        _adjust_planes(adjusted_fill[:1], adjusted_fill[1:2], adjusted_fill[2:], gains)
        _fill_gaps(out[layer], rectangles[start:stop], adjusted_fill)
        for index in range(start, stop):
            _resample_image(out[layer], addresses[index], sizes[index], matrices[index], rectangles[index], gains)


@compile_kernel
def _fill_gaps(planes: Array, rectangles: Array, color: Array) -> None:
    """Set the pixels of `planes` that are in none of `rectangles` to `color`."""
    height, width = planes.shape[1:]
    for y in range(height):
        x = 0
        while x < width:
            stop, is_covered = width, False
            for index in range(len(rectangles)):
                if rectangles[index, 1] <= y < rectangles[index, 3] and x < rectangles[index, 2]:
                    is_covered = rectangles[index, 0] <= x
                    stop = rectangles[index, 2] if is_covered else min(stop, rectangles[index, 0])
                    if is_covered:
                        break
            for channel in range(0 if is_covered else 3):
                _view_bytes(np.int64(planes.ctypes.data) + (channel * height + y) * width + x, stop - x)[:] = color[
                    channel
                ]
            x = stop


@compile_kernel
def _resample_image(
    planes: Array, address: int, size: Array, matrix: Array, rectangle: Array, gains: _ColorGains
) -> None:
    left, top, right, bottom = rectangle
    if right <= left or bottom <= top:
        return
    count, height, row_bytes = right - left, size[0], 3 * size[1]
    columns, weights, pairs = np.empty(count, np.int64), np.empty(count, u16), np.empty(3 * count + 1, u16)
    is_copy = True
    for x in range(count):
        columns[x], weights[x] = _map_to_source(left + x, matrix[0, 0], matrix[0, 2], size[1])
        is_copy &= weights[x] == 0 and columns[x] == columns[0] + x
    start, stop = 3 * columns.min(), min(3 * columns.max() + 6, row_bytes)
    row_buffer = np.zeros(stop - start + 8, np.uint8)
    for x in range(count):
        columns[x] = np.int64(row_buffer.ctypes.data) + 3 * columns[x] - start  # now the address of each pair
    plane_bytes = planes[0].size
    for y in range(top, bottom):
        row, weight = _map_to_source(y, matrix[1, 1], matrix[1, 2], height)
        target = np.int64(planes.ctypes.data) + y * planes.shape[2] + left
        # A tile accesses a short segment of each row, which the hardware prefetcher does not predict.
        for plane in range(3):
            _prefetch_bytes(target + 2 * planes.shape[2] + plane * plane_bytes, count + 63)
        red, green = _view_bytes(target, count), _view_bytes(target + plane_bytes, count)
        blue = _view_bytes(target + 2 * plane_bytes, count)
        upper = _view_bytes(address + row * row_bytes + start, stop - start)
        if is_copy and weight == 0:
            _split_channels(upper, red, green, blue)
        else:
            lower = _view_bytes(address + min(row + 1, height - 1) * row_bytes + start, stop - start)
            _blend_rows(upper, lower, u16(weight), row_buffer)
            _gather_pairs(columns, np.int64(pairs.ctypes.data))
            _blend_columns(pairs, weights, red, green, blue)
        next_address = address + _map_to_source(y + 4, matrix[1, 1], matrix[1, 2], height)[0] * row_bytes + start
        _prefetch_bytes(next_address, stop - start)
        _prefetch_bytes(next_address + row_bytes, stop - start)
        _adjust_planes(red, green, blue, gains)


@compile_kernel
def _map_to_source(pixel: int, gain: float, shift: float, length: int) -> tuple[int, int]:
    """Return the source pixel at or before the center of a canvas `pixel`, and the next pixel's weight in 1/256."""
    fixed_point = math.floor(min(max((pixel + 0.5 - shift) / gain - 0.5, 0.0), length - 1.0) * 256 + 0.5)
    return fixed_point >> 8, fixed_point & 255


@compile_kernel
def _split_channels(interleaved: Array, red: Array, green: Array, blue: Array) -> None:
    for x in range(len(red)):
        red[x], green[x], blue[x] = interleaved[3 * x], interleaved[3 * x + 1], interleaved[3 * x + 2]


@compile_kernel
def _interpolate(first: u16, second: u16, second_weight: u16) -> u16:
    return u16(u16(first) * u16(256 - second_weight) + u16(second) * second_weight + u16(128)) >> 8


@compile_kernel
def _blend_rows(upper: Array, lower: Array, lower_weight: u16, out: Array) -> None:
    for x in range(len(upper)):
        out[x] = _interpolate(upper[x], lower[x], lower_weight)


@compile_kernel
def _gather_pairs(source_addresses: Array, target_address: int) -> None:
    """Pack the left and right source pixels of each canvas pixel into 6 bytes. The target needs 2 spare bytes."""
    for x in range(len(source_addresses)):
        _copy_8_bytes(source_addresses[x], target_address + 6 * x)  # type: ignore[call-arg]


@compile_kernel
def _blend_columns(pairs: Array, weights: Array, red: Array, green: Array, blue: Array) -> None:
    for x in range(len(red)):
        red_green, blue_red, green_blue, weight = pairs[3 * x], pairs[3 * x + 1], pairs[3 * x + 2], weights[x]
        red[x] = _interpolate(red_green & 255, blue_red >> 8, weight)
        green[x] = _interpolate(red_green >> 8, green_blue & 255, weight)
        blue[x] = _interpolate(blue_red & 255, green_blue >> 8, weight)


@compile_kernel
def adjust_colors(images: Array, hsv_gains: Array, max_value: float) -> None:
    """Apply the (B, 4) result of `Augment.sample_hsv_gains` in place to (B, 3, H, W) `images` in [0, max_value]."""
    for index in range(len(images)):
        red, green, blue = images[index, 0].reshape(-1), images[index, 1].reshape(-1), images[index, 2].reshape(-1)
        _adjust_planes(red, green, blue, _convert_gains(hsv_gains[index], max_value))


@compile_kernel
def _convert_gains(hsv_gains: Array, max_value: float) -> _ColorGains:
    """Return whether HSV changes, whether the channels are reversed, and the scalar arguments of `_adjust_hsv`."""
    hue, saturation, value, is_reversed = hsv_gains
    arguments = f32(hue % 1 * 6), f32(saturation), f32(value), f32(max_value)
    return hue != 0 or saturation != 1 or value != 1, is_reversed != 0, arguments


@compile_kernel
def _adjust_planes(red: Array, green: Array, blue: Array, gains: _ColorGains) -> None:
    has_hsv_change, is_reversed, hsv_arguments = gains
    if has_hsv_change:
        _adjust_hsv(red, green, blue, *hsv_arguments)
    if is_reversed:
        for x in range(len(red)):
            red[x], blue[x] = blue[x], red[x]


@compile_kernel
def _adjust_hsv(
    red: Array, green: Array, blue: Array, hue_shift: f32, saturation_gain: f32, value_gain: f32, max_value: f32
) -> None:
    for x in range(len(red)):
        r, g, b = f32(red[x]), f32(green[x]), f32(blue[x])
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        # The hue is in sixths of the circle, in [-1, 5) both before and after the shift.
        difference = g - b if value == r else b - r if value == g else r - g
        sector = hue_shift if value == r else hue_shift + f32(2) if value == g else hue_shift + f32(4)
        reciprocal = f32(1) / max(chroma * value, f32(1))
        hue = sector + difference * value * reciprocal
        hue = hue - f32(6) if hue >= f32(5) else hue
        value = min(value * value_gain, max_value)
        chroma = value * min(chroma * chroma * reciprocal * saturation_gain, f32(1))
        value += f32(0.5)
        red[x] = np.int32(value - chroma * _clamp_fraction(f32(2) - abs(hue - f32(3))))
        green[x] = np.int32(value - chroma * _clamp_fraction(abs(hue - f32(2)) - f32(1)))
        blue[x] = np.int32(value - chroma * _clamp_fraction(f32(2) - abs(hue - f32(1))))


@compile_kernel
def _clamp_fraction(fraction: f32) -> f32:
    return min(max(fraction, f32(0)), f32(1))
