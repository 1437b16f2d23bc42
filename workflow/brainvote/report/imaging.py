"""The report's sections on images: t-maps with the selected regions, and quality control."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from nibabel import affines

from brainvote.features.atlas import RegionSelectionMap
from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.imaging.quality_control import QualityMetrics
from brainvote.imaging.tbss.skeleton import get_skeleton_image_path
from brainvote.report.formatting import render_template
from brainvote.report.plotting import (
    COLOR_PALETTE,
    FIGURE_WIDTH_INCHES,
    embed_figure,
    plot_brain_map,
)
from brainvote.report.quality import QUALITY_METRICS_BY_KIND, render_quality_section

_SKELETON_SLICE_COUNT = 6
_QUALITY_METRIC_LABELS = {
    "fit": "Fit",
    "lost_voxels": "Voxels lost from the common mask",
    "gm_ml": "Grey matter, ml",
    "wm_ml": "White matter, ml",
    "csf_ml": "CSF, ml",
}


def plot_skeleton(mean_fa: Volume, skeleton: Volume, tube: Volume) -> Figure:
    """Plot the skeleton and its tubular voxels on axial slices, in neurological orientation."""
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 2.3), layout="constrained")
    x, y, z = np.nonzero(mean_fa.values > 0)
    bounding_box = slice(x.min(), x.max() + 1), slice(y.min(), y.max() + 1)
    spacing = mean_fa.grid.spacing
    slice_indices = np.percentile(z, np.linspace(10, 90, _SKELETON_SLICE_COUNT)).astype(int)
    for axes, index in zip(figure.subplots(1, _SKELETON_SLICE_COUNT), slice_indices, strict=True):
        fa_slice, skeleton_slice, tube_slice = (
            volume.values[*bounding_box, index][::-1].T for volume in (mean_fa, skeleton, tube)
        )
        image = np.repeat(np.clip(fa_slice / 0.8, 0, 1)[..., None], 3, axis=2)
        image[skeleton_slice > 0] = (0, 0.85, 0.3)
        image[(skeleton_slice > 0) & (tube_slice > 0)] = (1, 0.4, 0.8)
        axes.imshow(image, origin="lower", aspect=spacing[1] / spacing[0], interpolation="none")
        z_mm = affines.apply_affine(mean_fa.affine, [x.mean(), y.mean(), index])[2]
        axes.set_title(f"z = {z_mm:.0f} mm".replace("-", "−"), size=9)
        axes.set_axis_off()
    return figure


def plot_quality_histograms(quality_metrics: QualityMetrics) -> Figure:
    """Plot a histogram of each quality metric over the cohort."""
    values_by_label = {
        _QUALITY_METRIC_LABELS[key]: values
        for key, values in quality_metrics.get_measurements().items()
        if key in _QUALITY_METRIC_LABELS
    }
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 2.2), layout="constrained")
    (panels,) = figure.subplots(1, len(values_by_label), sharey=True, squeeze=False)
    for axes, (label, values) in zip(panels, values_by_label.items(), strict=True):
        axes.hist(values, bins=20, color=COLOR_PALETTE[0])
        axes.set_xlabel(label)
        axes.locator_params("x", nbins=4)
    panels[0].set_ylabel("Scans")
    panels[0].yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def render_region_map(
    selection: RegionSelectionMap, group_name: str, classes: Sequence[str], figure_stem: Path
) -> Markup:
    """Render a group's t-map, and how often each region was selected.

    Parameters
    ----------
    selection
        The t-map of all subjects, and the regions that each split selected.
    classes
        The contrast's classes, the reference class first.
    figure_stem
        The path, without a suffix, at which to save the figure.
    """
    is_selected = np.append(False, selection.chosen[-1])
    critical_t = float(selection.critical)
    # Clip the colour range, so that a few extreme voxels do not desaturate the rest.
    color_limit = float(np.clip(np.nanmax(np.abs(selection.t)), 1.25 * critical_t, 3 * critical_t))
    figure = plot_brain_map(
        selection.backdrop,
        selection.t,
        selection.regions * is_selected[selection.regions],
        VoxelGrid(selection.regions.shape, selection.affine),
        critical_t,
        color_limit,
        f"t, where |t| > {critical_t:.2f}",
    )
    frequencies = selection.chosen[:-1].mean(axis=0)
    regions = [
        {
            "name": selection.names[index],
            "is_selected": is_selected[index + 1],
            "significant_fraction": selection.fractions[index],
            "selection_frequency": frequencies[index],
        }
        for index in np.lexsort((-frequencies, -selection.fractions))
        if is_selected[index + 1] or frequencies[index]
    ]
    return render_template(
        "region_map.html",
        group=group_name,
        classes=classes,
        figure=embed_figure(figure, figure_stem),
        regions=regions,
        selected_count=is_selected.sum(),
        region_count=len(selection.names),
    )


def render_imaging_section(imaging: Mapping[str, Any], figure_directory: Path) -> Markup:
    """Render the t-maps and the quality control, and save their figures in `figure_directory`.

    `imaging` holds the settings and the paths of each imaging stage that ran, and of each t-map.
    """
    region_maps = [
        render_region_map(
            RegionSelectionMap.load(Path(t_map["file"])),
            t_map["group"],
            t_map["classes"],
            figure_directory / t_map["stem"],
        )
        for t_map in imaging["regions"]
    ]
    quality_sections = list(_render_quality_sections(imaging, figure_directory))
    return render_template(
        "imaging.html", region_maps=region_maps, quality_sections=quality_sections
    )


def _render_quality_sections(
    imaging: Mapping[str, Any], figure_directory: Path
) -> Iterator[Markup]:
    """Yield the quality-control section of each imaging stage that ran."""
    for stage in filter(imaging.get, ("tbss", "vbm")):
        metadata, figures = imaging[stage], []
        quality_metrics = QUALITY_METRICS_BY_KIND[metadata["kind"]].load(Path(metadata["review"]))
        if stage == "tbss":
            names = ("mean_FA", "mean_FA_skeleton_mask", "tube_mask")
            images = [
                Volume.read(get_skeleton_image_path(Path(metadata["folder"]), name))
                for name in names
            ]
            data_uri = embed_figure(plot_skeleton(*images), figure_directory / "tbss-skeleton")
            caption = "It should run along the middle of each tract. Pink is searched as a tube."
            figures.append((data_uri, "The skeleton over the mean FA", caption))
        data_uri = embed_figure(
            plot_quality_histograms(quality_metrics), figure_directory / f"{stage}-quality"
        )
        figures.append((data_uri, "Each scan against the cohort", "Look at any that stands apart."))
        yield render_quality_section(quality_metrics, metadata["limits"], figures)
