"""Shared figure style, layout and saving, and statistical maps on brain slices."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from nibabel import affines, orientations

from brainvote.imaging.core.volume import VoxelGrid
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# Left, bottom, width and height, in inches.
AxesBounds = tuple[float, ...]
MATPLOTLIB_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    # Automatic placement of a title would measure every tick.
    "axes.titley": 1,
    "font.size": 9,
    "legend.frameon": False,
    # A dollar sign in a user's class or group name must not start mathtext.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "brainvote",
}

# Okabe and Ito's palette, which is distinguishable under colour-vision deficiency.
COLOR_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999")
FIGURE_WIDTH_INCHES = 9.0


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Save `figure` as `<stem>.png` and `<stem>.svg`, and return the SVG."""
    svg_path = Path(f"{stem}.svg")
    figure.savefig(f"{stem}.png", dpi=150, pil_kwargs={"compress_level": 1})
    figure.savefig(svg_path, metadata={"Date": None})
    return svg_path.read_bytes()


def embed_figure(figure: Figure, stem: Path) -> str:
    """Save `figure` like `save_figure`, and return the SVG as a data URI."""
    return "data:image/svg+xml;base64," + b64encode(save_figure(figure, stem)).decode()


def add_labeled_axes(
    figure: Figure,
    bounds: AxesBounds,
    x_label: str,
    y_label: str = "",
    x_label_offset: float = 0.28,
) -> Axes:
    """Add axes with labels at fixed offsets; automatic placement would lay out the ticks again.

    Parameters
    ----------
    bounds
        Left, bottom, width and height, in inches.
    x_label_offset
        The distance of `x_label` below the axes, in inches.
    """
    axes = figure.add_axes(tuple(np.divide(bounds, np.tile(figure.get_size_inches(), 2))))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_label_coords(0.5, -x_label_offset / bounds[3])
    axes.yaxis.set_label_coords(-0.43 / bounds[2], 0.5)
    return axes


def create_canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Create a figure with one invisible axes whose data coordinates are inches.

    Drawing many images on it is much faster than creating axes for each.
    """
    figure = Figure(figsize=(width, height))
    canvas = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
    canvas.set_axis_off()
    return figure, canvas


def draw_image(canvas: Axes, image: FloatArray, bounds: AxesBounds) -> None:
    """Draw an RGB `image` of shape (row_count, column_count, 3), with values from 0 to 1."""
    left, bottom, width, height = bounds
    rgba = np.dstack([image * 255, np.full(image.shape[:2], 255)]).astype(np.uint8)
    extent = (left, left + width, bottom, bottom + height)
    canvas.imshow(rgba, extent=extent, aspect="auto", interpolation="none")


def draw_colorbar(
    canvas: Axes, colors: FloatArray, bounds: AxesBounds, ticks: Sequence[float], label: str
) -> None:
    """Draw `colors` of shape (color_count, 3) and evenly spaced `ticks`, from bottom to top."""
    left, bottom, width, height = bounds
    draw_image(canvas, colors[::-1, None], bounds)
    for tick, y in zip(ticks, np.linspace(bottom, bottom + height, len(ticks)), strict=True):
        canvas.text(left + width + 0.05, y, f"{tick:.2g}".replace("-", "−"), va="center")
    canvas.text(left + width + 0.5, bottom + height / 2, label, rotation=90, va="center")


def add_top_legend(axes: Axes) -> None:
    """Add a legend of five columns above `axes`."""
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, borderaxespad=0.2)


_AXIAL_AXIS, _CORONAL_AXIS = 2, 1
_SLICES_PER_ROW = 4
_OUTLINE_COLOR = "#009e73"
_CELL_WIDTH_INCHES = 1.95
# For each row of slices: its axis, and its bottom and height in inches.
_SLICE_ROWS = ((_AXIAL_AXIS, 2.25, 2.2), (_CORONAL_AXIS, 0.05, 1.85))


def plot_brain_map(
    background: FloatArray,
    values: FloatArray,
    regions: IntArray,
    grid: VoxelGrid,
    threshold: float,
    color_limit: float,
    label: str,
) -> Figure:
    """Plot a signed map on axial and coronal slices, in neurological orientation.

    Parameters
    ----------
    background, values, regions : shape grid.shape
        The cohort's mean image, the map, and region labels, of which those above 0 are outlined.
    grid
        The grid of the three volumes, in any axis order.
    threshold
        Only voxels whose absolute value exceeds this are coloured.
    color_limit
        The colour scale runs from minus to plus this value.
    label
        The label of the colour bar.
    """
    orientation = orientations.io_orientation(grid.affine)
    background, values, regions = (
        orientations.apply_orientation(np.nan_to_num(array), orientation)
        for array in (background, values, regions)
    )
    grid = grid.reorient_like(VoxelGrid(grid.shape, np.eye(4)))
    max_intensity = (
        float(np.percentile(background[background > 0], 99.5)) if (background > 0).any() else 1.0
    )
    is_suprathreshold = np.abs(values) > threshold
    brain_mask = (background > 0.05 * max_intensity) | (regions > 0) | (values != 0)
    voxel_weights = (
        (regions > 0) * (1 + 4 * is_suprathreshold)
        if regions.any()
        else is_suprathreshold * (values / color_limit) ** 2
    )
    # A small weight for the whole brain fills the row when the regions span few slices.
    voxel_weights = voxel_weights + 0.001 * brain_mask
    bounding_box = [
        _find_nonzero_extent(brain_mask.any(axis=other_axes))
        for other_axes in ((1, 2), (0, 2), (0, 1))
    ]
    extent_mm = np.array([extent.stop - extent.start for extent in bounding_box]) * grid.spacing
    scale = min(
        0.95 * _CELL_WIDTH_INCHES / extent_mm[0],
        *(height / extent_mm[3 - axis] for axis, _, height in _SLICE_ROWS),
    )

    figure, canvas = create_canvas(FIGURE_WIDTH_INCHES, 4.8)
    colormap = colormaps["RdBu_r"]
    for axis, bottom, height in _SLICE_ROWS:
        vertical_axis = 3 - axis
        size = scale * extent_mm[[0, vertical_axis]]
        for column, slice_index in enumerate(sorted(_select_slice_indices(voxel_weights, axis))):
            background_slice, value_slice, mask_slice, region_slice = (
                np.moveaxis(array, axis, 0)[slice_index][
                    bounding_box[0], bounding_box[vertical_axis]
                ].T
                for array in (background, values, is_suprathreshold, regions)
            )
            # Light greys, so that dark colours and the outline stand out.
            image = np.repeat(
                1 - 0.45 * np.clip(background_slice / max_intensity, 0, 1)[..., None], 3, axis=2
            )
            image[mask_slice] = colormap(0.5 + value_slice[mask_slice] / (2 * color_limit))[:, :3]
            corner = np.array([_CELL_WIDTH_INCHES * (column + 0.5), bottom + height / 2]) - size / 2
            draw_image(canvas, image[::-1], (*corner, *size))
            if region_slice.any():
                outlines = _compute_region_outlines(region_slice)
                edges = corner + outlines * size / region_slice.shape[::-1]
                canvas.plot(*edges.T, color=_OUTLINE_COLOR, linewidth=0.9)
            center = np.where(np.arange(3) == axis, slice_index, np.array(grid.shape) / 2)
            position_mm = round(affines.apply_affine(grid.affine, center)[axis])
            title = f"{'xyz'[axis]} = {position_mm} mm".replace("-", "−")
            _draw_slice_title(canvas, column, bottom + height, title)

    colorbar_values = np.linspace(-color_limit, color_limit, 128)
    colorbar_colors = colormap(0.5 + colorbar_values / (2 * color_limit))[:, :3]
    colorbar_colors[np.abs(colorbar_values) <= threshold] = 0.85
    draw_colorbar(
        canvas, colorbar_colors, (8.05, 0.7, 0.15, 3.4), (-color_limit, 0, color_limit), label
    )
    return figure


def _find_nonzero_extent(mask: BoolArray) -> slice:
    """Return the slice from the first to the last true element, or everything if there is none."""
    indices = np.flatnonzero(mask)
    return slice(indices[0], indices[-1] + 1) if len(indices) else slice(0, len(mask))


def _select_slice_indices(voxel_weights: FloatArray, axis: int) -> Iterator[int]:
    """Yield the slices with the largest total weights, suppressing the neighbours of each."""
    totals = voxel_weights.sum(axis=(0, 3 - axis))
    min_distance = np.count_nonzero(totals) // (3 * _SLICES_PER_ROW)
    for _ in range(_SLICES_PER_ROW):
        if totals.any():
            best_index = int(totals.argmax())
            totals[max(best_index - min_distance, 0) : best_index + min_distance + 1] = 0
            yield best_index


def _compute_region_outlines(regions: IntArray) -> FloatArray:
    """Return the edges between regions as one NaN-separated polyline, which keeps an SVG small."""
    padded = np.pad(regions, 1)
    vertical_edges = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1])[:, None, ::-1]
    horizontal_edges = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1])[:, None, ::-1]
    segment_offsets = np.array([[0, 0], [0, 1], [np.nan, np.nan]])
    return np.concatenate(
        [vertical_edges + segment_offsets, horizontal_edges + segment_offsets[:, ::-1]]
    ).reshape(-1, 2)


def _draw_slice_title(canvas: Axes, column: int, top: float, title: str) -> None:
    """Draw a slice's title and, in the first column, the left and right markers."""
    canvas.text(_CELL_WIDTH_INCHES * (column + 0.5), top + 0.08, title, ha="center")
    if not column:
        canvas.text(0.08, top + 0.08, "L", weight="bold")
        canvas.text(_CELL_WIDTH_INCHES - 0.08, top + 0.08, "R", ha="right", weight="bold")
