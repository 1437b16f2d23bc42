"""The quality-control section of TBSS and of VBM. This module imports no plotting library."""

from base64 import b64encode
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup

from brainvote.imaging.quality_control import QualityMetrics
from brainvote.imaging.tbss.quality_control import TbssQualityMetrics
from brainvote.imaging.vbm.quality_control import MapQualityMetrics, T1QualityMetrics
from brainvote.report.formatting import render_template

QUALITY_METRICS_BY_KIND: dict[str, type[QualityMetrics]] = {
    "dti": TbssQualityMetrics,
    "t1": T1QualityMetrics,
    "maps": MapQualityMetrics,
}
# The heading and the format string of each quality metric.
_COLUMN_FORMATS = {
    "fit": ("Fit", "{:.2f}"),
    "least_jacobian": ("Least Jacobian", "{:.2f}"),
    "lost_voxels": ("Voxels lost", "{:,}"),
    "lost_white_matter": ("White matter lost", "{:.1%}"),
    "gm_ml": ("Grey, ml", "{:,.0f}"),
    "wm_ml": ("White, ml", "{:,.0f}"),
    "csf_ml": ("CSF, ml", "{:,.0f}"),
    "tiv_ml": ("Total, ml", "{:,.0f}"),
}


def render_quality_section(
    quality_metrics: QualityMetrics,
    limits: Mapping[str, float],
    figures: Sequence[tuple[str, str, str]] = (),
) -> Markup:
    """Render the scans that fail quality control first, then the others by ascending fit.

    Parameters
    ----------
    limits
        The thresholds that `quality_metrics.list_qc_failures` applies.
    figures
        The data URI, the title and the caption of each figure of the whole cohort.
    """
    qc_failures, names = quality_metrics.list_qc_failures(limits), quality_metrics.scan_names
    measurements = {
        key: values
        for key, values in quality_metrics.get_measurements().items()
        if np.isfinite(values).any()
    }
    scans = [
        {
            "name": names[index],
            "cells": [
                _COLUMN_FORMATS[key][1].format(values[index])
                for key, values in measurements.items()
            ],
            "qc_failures": qc_failures[index],
            "thumbnail": "data:image/jpeg;base64,"
            + b64encode(quality_metrics.thumbnails[index]).decode(),
        }
        for index in sorted(
            quality_metrics.indices_by_ascending_fit, key=lambda index: not qc_failures[index]
        )
    ]
    return render_template(
        "quality.html",
        stage=quality_metrics.STAGE,
        is_precomputed=isinstance(quality_metrics, MapQualityMetrics),
        headings=[_COLUMN_FORMATS[key][0] for key in measurements],
        scans=scans,
        visible_count=max(4, sum(map(bool, qc_failures))),
        figures=figures,
        skull_stripped_count=int(np.sum(getattr(quality_metrics, "stripped", 0))),
    )
