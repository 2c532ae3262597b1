"""The pixel cost of each batching strategy on a set of image sizes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from rich.console import RenderableType
from rich.table import Table

from oblong.geometry.sizing import Size, Sizes, Sizing, round_up
from oblong.planning.plan import BasePlan
from oblong.reports.formatting import format_count, format_size


@dataclass(frozen=True)
class BatchingCost:
    """The canvases of one batching strategy. `content_pixels` is the area of the resized images without padding."""

    name: str
    images_per_canvas: Mapping[Size, int]
    content_pixels: float
    shuffles: bool

    @property
    def pixels(self) -> int:
        return sum(height * width * count for (height, width), count in self.images_per_canvas.items())

    @property
    def padding(self) -> float:
        return 1 - self.content_pixels / self.pixels

    @property
    def shape_count(self) -> int:
        return len(self.images_per_canvas)


@dataclass(frozen=True)
class PaddingReport:
    """A plan compared with the usual batching strategies on the same images.

    Attributes:
        fixed: All images on the single canvas with the least padding, among stride multiples with the plan's long side.
        shrunk_count: The number of images that are smaller on that canvas than on a square.
    """

    plan: BasePlan
    square: BatchingCost
    sorted_once: BatchingCost
    oblong: BatchingCost
    fixed: BatchingCost
    shrunk_count: int

    @classmethod
    def from_plan(cls, plan: BasePlan) -> PaddingReport:
        sizes, stride = plan.sizes, plan.sizing.stride
        long_side = plan.long_side
        side, areas = round_up(long_side, stride), Sizing(long_side).compute_resized_sizes(sizes).prod(axis=1)
        ratios, content_pixels = np.sort(sizes[:, 0] / sizes[:, 1]), int(areas.sum())
        canvases = _count_sorted_canvases(ratios, long_side, stride, plan.batch_size)
        fixed_canvas = _find_best_canvas(ratios, side, stride)
        fixed_areas = Sizing(fixed_canvas).compute_resized_sizes(sizes).prod(axis=1)
        return cls(
            plan,
            BatchingCost("square", {(side, side): len(sizes)}, content_pixels, True),
            # Ultralytics keeps shuffling if all batches come out the same shape.
            BatchingCost("sorted once", canvases, content_pixels, len(canvases) == 1),
            BatchingCost("oblong", plan.images_per_canvas, plan.pixels * (1 - plan.padding), plan.config.shuffle),
            BatchingCost("fixed", {fixed_canvas: len(sizes)}, int(fixed_areas.sum()), True),
            int((fixed_areas < areas).sum()),
        )

    @property
    def fixed_canvas(self) -> Size:
        return next(iter(self.fixed.images_per_canvas))

    def to_json(self) -> dict[str, object]:
        settings = {
            key: self.plan.config.to_stored().get(key) for key in ("size", "stride", "batch_size", "max_shapes")
        }
        batchings = {
            cost.name.replace(" ", "_"): {
                "padding": cost.padding,
                "pixels": cost.pixels,
                "shapes": cost.shape_count,
                "shuffles": cost.shuffles,
            }
            for cost in (self.square, self.sorted_once, self.oblong)
        }
        canvases = [
            {"height": height, "width": width, "images": count}
            for (height, width), count in self.oblong.images_per_canvas.items()
        ]
        height, width = self.fixed_canvas
        fixed = {"height": height, "width": width, "padding": self.fixed.padding, "pixels": self.fixed.pixels}
        return {
            "images": len(self.plan.sizes),
            **settings,
            "steps": len(self.plan),
            "batchings": batchings,
            "saved": self.plan.pixel_savings,
            "canvases": canvases,
            "best_fixed": fixed | {"shrunk": self.shrunk_count},
        }

    def to_text(self) -> Iterator[RenderableType]:
        plan, images = self.plan, len(self.plan.sizes)
        yield (
            f"{format_count(images, 'image')} at size {format_size(plan.sizing.size)}, stride {plan.sizing.stride}, "
            f"in batches of {plan.batch_size}\n"
        )
        table = _create_table("batching", "padding", "pixels an epoch", "of square", "shapes", "shuffles")
        for cost in self.square, self.sorted_once, self.oblong:
            fraction, shuffles = cost.pixels / self.square.pixels, "yes" if cost.shuffles else "no"
            table.add_row(
                cost.name, f"{cost.padding:.1%}", f"{cost.pixels:,}", f"{fraction:.1%}", str(cost.shape_count), shuffles
            )
        yield table
        if self.plan.pixel_savings < 0.02:
            yield "\nRectangular batches save less than 2% of the pixels on these images.\n"
        else:
            yield f"\noblong gives the model {self.plan.pixel_savings:.1%} fewer pixels than squares do.\n"
        table = _create_table("height x width", "images", "share")
        for canvas, count in self.oblong.images_per_canvas.items():
            table.add_row(format_size(canvas), f"{count:,}", f"{count / images:.1%}")
        yield table
        yield (
            f"\nBest fixed shape: {format_size(self.fixed_canvas)}, with {self.fixed.padding:.1%} padding. "
            f"It shrinks {self.shrunk_count / images:.1%} of the images."
        )


def _create_table(first_heading: str, *other_headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in first_heading, *other_headings:
        table.add_column(heading, justify="left" if heading == first_heading else "right", overflow="fold")
    return table


def _count_sorted_canvases(ratios: np.ndarray, size: int, stride: int, batch_size: int) -> Counter[Size]:
    """Count the images on each canvas if batches are consecutive in the sorted height / width `ratios`."""
    starts = np.arange(0, len(ratios), min(batch_size, len(ratios)))
    counts = np.diff(starts, append=len(ratios))
    side_fractions = np.column_stack([ratios[starts + counts - 1], 1 / ratios[starts]]).clip(max=1)
    canvases: Sizes = round_up(side_fractions * size, stride).astype(np.int64)
    totals: Counter[Size] = Counter()
    for (height, width), count in zip(canvases.tolist(), counts.tolist(), strict=True):
        totals[height, width] += count
    return totals


def _find_best_canvas(ratios: np.ndarray, side: int, stride: int) -> Size:
    """Return the canvas with the least padding for the ascending height / width `ratios`.

    An image with the ratio r covers min(r / c, c / r) of a canvas with the ratio c.
    """
    short_sides = range(stride, side + 1, stride)
    canvases = [(short_side, side) for short_side in short_sides] + [(side, short_side) for short_side in short_sides]
    canvas_ratios = np.divide(*np.transpose(canvases))
    boundaries = ratios.searchsorted(canvas_ratios)
    sums, inverse_sums = (np.append(0, values.cumsum()) for values in (ratios, 1 / ratios))
    return canvases[
        np.argmax(sums[boundaries] / canvas_ratios + (inverse_sums[-1] - inverse_sums[boundaries]) * canvas_ratios)
    ]
