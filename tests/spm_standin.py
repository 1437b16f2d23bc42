"""A fake SPM executable for the Octave, MATLAB and standalone runners.

It records its invocation, parses the batch and writes the files that SPM would, with the same
names. Segmentation uses intensities only and every warp is affine, so it suits only simulated
scans.
"""

import json
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
from nibabel import affines
from scipy import ndimage

_CALL_LOG_FILENAME = "calls.jsonl"
_MNI_EXTENT_MM = np.array([180, 216, 180])
_BRAIN_CENTER_MM = np.array([0, -21, 10])
_BRAIN_SD_MM = np.array([32, 39, 30])
_INSTALLATION_FILES = {
    "Contents.m": "% A stand-in\n% Version 7771 (SPM12) 13-Jan-20\n",
    "spm.m": "",
    "spm_jobman.m": "",
    "spm_diffeo.mex": "",
    "@file_array/private/file2mat.mex": "",
    "tpm/TPM.nii": "",
    "toolbox/DARTEL/spm_dartel_template.m": "NU = cat(2,fields.each);\ndisp(NU(i).name);\n",
}


def install_fake_spm(directory, runner="octave"):
    """Install the fake SPM in `directory`, and return its `vbm.spm` config section."""
    directory = Path(directory).absolute()
    if runner == "standalone":
        program = directory / "run_spm12.sh"
        file_contents = {"runtime/version": ""}
        directory.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(directory / "spm12.ctf", "w") as archive:
            archive.writestr("spm12/spm12/Contents.txt", _INSTALLATION_FILES["Contents.m"])
        paths = {"path": program, "runtime": directory / "runtime"}
    else:
        program = directory / runner
        file_contents = {f"spm12/{name}": text for name, text in _INSTALLATION_FILES.items()}
        paths = {"path": directory / "spm12", "program": program}
    command = shlex.join([sys.executable, __file__, str(directory / _CALL_LOG_FILENAME)])
    for name, text in (
        file_contents | {program.name: f'#!/bin/sh\nexec {command} "$0" "$@"\n'}
    ).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
    program.chmod(0o755)
    return {"runner": runner} | {key: str(path) for key, path in paths.items()}


def read_spm_calls(directory):
    """Read the `command`, `batch`, `environment` and other `scripts` of each recorded call."""
    return [
        json.loads(line) for line in Path(directory, _CALL_LOG_FILENAME).read_text().splitlines()
    ]


def main(call_log_path, *command):
    """Record the call, and run each module of the batch in the working directory."""
    scripts = {path.name: path.read_text() for path in Path().glob("*.m")}
    batch = scripts.pop("job.m")
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("BRAINVOTE_") or name.endswith("_NUM_THREADS")
    }
    call = {"command": command, "batch": batch, "environment": environment, "scripts": scripts}
    with Path(call_log_path).open("a") as file:
        file.write(json.dumps(call) + "\n")
    modules = {}
    for name, field, value in re.findall(r"\.spm\.((?:tools\.)?\w+\.\w+)\.(\S+) = (.*);", batch):
        modules.setdefault(name, {})[field] = value
    for name, fields in modules.items():
        _MODULE_HANDLERS[name](fields)
        print(f"Done    '{name}'")


def _run_segmentation(fields):
    """Emulate Segment."""
    (filename,) = _parse_filenames(fields["channel.vols"])
    scan = nibabel.load(filename)
    corrected, tissue_maps, brain_mask = _classify_tissues(scan.get_fdata())
    _save_image(f"m{filename}", corrected, scan.affine)
    brain_coordinates = affines.apply_affine(scan.affine, np.argwhere(brain_mask))
    scales = brain_coordinates.std(axis=0) / _BRAIN_SD_MM
    to_scan = affines.from_matvec(
        np.diag(scales), brain_coordinates.mean(axis=0) - scales * _BRAIN_CENTER_MM
    )
    shape, affine = _make_mni_grid(float(fields["warp.vox"]))
    for number, tissue_map in enumerate(tissue_maps, 1):
        _save_image(f"c{number}{filename}", tissue_map, scan.affine)
        dartel_import = _resample_values(
            tissue_map, np.linalg.inv(scan.affine) @ to_scan @ affine, shape
        )
        if number < 3:
            _save_image(f"rc{number}{filename}", dartel_import, affine, to_scan)


def _classify_tissues(values):
    """Return the bias-corrected scan, the GM, WM and CSF maps, and the brain mask."""
    bright_mask = values > 0.45 * np.percentile(values[values > values.mean()], 80)
    component_labels, _ = ndimage.label(ndimage.binary_erosion(bright_mask))
    largest_component = component_labels == 1 + np.bincount(component_labels.ravel())[1:].argmax()
    brain_mask = ndimage.binary_fill_holes(ndimage.binary_dilation(largest_component, iterations=2))
    coordinates = np.stack([*np.indices(values.shape), np.ones(values.shape)], axis=-1)
    intensities, design = (
        np.maximum(values[largest_component], 1e-6),
        coordinates[largest_component],
    )
    tissue_medians, bias_coefficients = np.percentile(intensities, [20, 85]), np.zeros(4)
    for _ in range(6):
        corrected_intensities = intensities / np.exp(design @ bias_coefficients)
        wm_mask = corrected_intensities > tissue_medians.mean()
        tissue_medians = np.array(
            [np.median(corrected_intensities[~wm_mask]), np.median(corrected_intensities[wm_mask])]
        )
        bias_coefficients = np.linalg.lstsq(
            design, np.log(intensities / tissue_medians[wm_mask.astype(int)])
        )[0]
    corrected = values / np.exp(coordinates @ bias_coefficients)
    knots = [0.4 * tissue_medians[0], *tissue_medians]
    knot_fractions = ([0, 1, 0], [0, 0, 1], [1, 0, 0])
    return (
        corrected,
        [brain_mask * np.interp(corrected, knots, fractions) for fractions in knot_fractions],
        brain_mask,
    )


def _run_template_creation(fields):
    """Emulate DARTEL template creation."""
    filenames = _parse_filenames(fields["images"])
    gm_filenames, wm_filenames = filenames[: len(filenames) // 2], filenames[len(filenames) // 2 :]
    reference, template = nibabel.load(gm_filenames[0]), 0
    for scan_filenames in zip(gm_filenames, wm_filenames, strict=True):
        voxel_affine = _fit_affine(
            scan_filenames[0],
            reference.get_fdata(),
            f"u_{Path(scan_filenames[0]).stem}_Template.nii",
        )
        aligned_maps = [
            _resample_values(nibabel.load(filename).get_fdata(), voxel_affine, reference.shape)
            for filename in scan_filenames
        ]
        template += np.stack(aligned_maps, axis=-1) / len(gm_filenames)
    for stage in range(7):
        _save_image(f"Template_{stage}.nii", template, reference.affine)


def _run_registration(fields):
    """Emulate DARTEL registration to existing templates."""
    gm_filename, _ = _parse_filenames(fields["images"])
    (template_filename,) = _parse_filenames(fields["settings.param(6).template"])
    _fit_affine(
        gm_filename, nibabel.load(template_filename).get_fdata()[..., 0], f"u_{gm_filename}"
    )


def _fit_affine(filename, fixed, flow_field_filename):
    """Fit an affine by Gauss-Newton, write it as the flow field, and return it in voxel units."""
    image = nibabel.load(filename)
    moving, fixed = (ndimage.gaussian_filter(values, 1) for values in (image.get_fdata(), fixed))
    voxels = np.argwhere(fixed > 0.05)
    voxels = voxels[:: 1 + len(voxels) // 10_000]
    indices, points = tuple(voxels.T), np.column_stack([voxels, np.ones(len(voxels))])
    design = np.hstack([gradient[indices][:, None] * points for gradient in np.gradient(fixed)])
    voxel_affine, pseudoinverse = np.eye(4), np.linalg.pinv(design)
    for _ in range(30):
        sampled = ndimage.map_coordinates(moving, voxel_affine[:3] @ points.T, order=1)
        voxel_affine[:3] += voxel_affine[:3, :3] @ (
            pseudoinverse @ (fixed[indices] - sampled)
        ).reshape(3, 4)
    to_scan = (
        _read_scan_affine(filename) @ image.affine @ voxel_affine @ np.linalg.inv(image.affine)
    )
    _save_image(flow_field_filename, np.zeros((2, 2, 2, 1, 3)), image.affine, to_scan)
    return voxel_affine


def _run_modulation(fields):
    """Emulate modulated normalization to MNI space."""
    (flow_field_filename,) = _parse_filenames(fields["data.subj.flowfield"])
    grid = _make_mni_grid(float(fields["vox"].partition("*")[0]))
    for filename in _parse_filenames(fields["data.subj.images"]):
        _warp_image(
            filename,
            "mw",
            flow_field_filename,
            *grid,
            gain=np.linalg.det(_read_scan_affine(flow_field_filename)),
        )


def _run_deformation(fields):
    """Emulate the Deformations utility."""
    (flow_field_filename,) = _parse_filenames(fields["comp{1}.dartel.flowfield"])
    (template_filename,) = _parse_filenames(fields["comp{1}.dartel.template"])
    Path(f"{Path(template_filename).stem}_2mni.mat").touch()
    reference = nibabel.load(
        [*_parse_filenames(fields.get("comp{2}.id.space", "")), template_filename][0]
    )
    for filename in _parse_filenames(fields["out{1}.pull.fnames"]):
        _warp_image(filename, "w", flow_field_filename, reference.shape[:3], reference.affine)


def _warp_image(filename, prefix, flow_field_filename, shape, affine, gain=1):
    """Resample an image with the flow field's affine, and write it with `prefix`."""
    image = nibabel.load(filename)
    voxel_affine = np.linalg.inv(image.affine) @ _read_scan_affine(flow_field_filename) @ affine
    volumes = np.moveaxis(image.get_fdata().reshape(*image.shape[:3], -1), -1, 0)
    warped = np.stack(
        [_resample_values(volume, voxel_affine, shape) for volume in volumes], axis=-1
    )
    _save_image(prefix + filename, gain * warped.squeeze(), affine)


def _parse_filenames(expression):
    return re.findall(r"fullfile\(pwd,'([^',]+)", expression)


def _make_mni_grid(voxel_size):
    corner = voxel_size * np.round(np.array([90, -126, -72]) / voxel_size)
    shape = tuple(int(step_count) + 1 for step_count in np.round(_MNI_EXTENT_MM / voxel_size))
    return shape, affines.from_matvec(np.diag([-voxel_size, voxel_size, voxel_size]), corner)


def _resample_values(values, voxel_affine, shape):
    return ndimage.affine_transform(values, voxel_affine, output_shape=shape, order=1)


def _save_image(filename, values, affine, to_scan=None):
    """Write an image, storing `to_scan` (MNI mm to scan mm) in a header extension."""
    image = nibabel.Nifti1Image(values.astype(np.float32), affine)
    if to_scan is not None:
        text = json.dumps(to_scan.tolist()).encode()
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", text))
    image.to_filename(filename)


def _read_scan_affine(filename):
    extensions = nibabel.load(filename).header.extensions
    return np.array(json.loads(extensions[0].content)) if extensions else np.eye(4)


_MODULE_HANDLERS = {
    "spatial.preproc": _run_segmentation,
    "tools.dartel.warp": _run_template_creation,
    "tools.dartel.warp1": _run_registration,
    "tools.dartel.mni_norm": _run_modulation,
    "util.defs": _run_deformation,
}

if __name__ == "__main__":
    main(*sys.argv[1:])
