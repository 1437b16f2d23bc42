"""Tests that the input checks distinguish FA maps from T1 scans."""

from pathlib import Path

import pytest

from brainvote.cli.simulation import write_fa_template
from brainvote.imaging.core.volume import Volume
from brainvote.imaging.tbss.validation import inspect_reference_image
from brainvote.imaging.vbm.validation import list_t1_errors
from brainvote.utils.errors import InputError
from studies import require_shared_data, save_image


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_template_check_accepts_simulated_fa_and_rejects_inverted_contrast():
    write_fa_template(Path("fa.nii.gz"), 4)
    fa = Volume.read(Path("fa.nii.gz"))
    assert inspect_reference_image("template", Path("fa.nii.gz")).grid.shape == fa.grid.shape
    save_image("inverted.nii", (fa.values > 0) * (1 - fa.values), fa.affine)
    with pytest.raises(InputError, match="looks like a T1 scan"):
        inspect_reference_image("template", Path("inverted.nii"))


@pytest.mark.parametrize("name", ["niivue_FA", "tractor_FA", "tractseg_FA"])
def test_real_fa_map_is_accepted_as_template_and_rejected_as_t1(name):
    path = require_shared_data(f"dti-native/{name}.nii.gz")
    assert inspect_reference_image("template", path).path == path
    assert "looks like an FA map" in list_t1_errors(Volume.read(path))[0]


@pytest.mark.parametrize("name", ["oasis-t1/1000_SS", "t1-wholehead/mrtrix_sub-01_T1w"])
def test_real_t1_is_rejected_as_template_and_accepted_as_t1_on_unit_scale(name):
    path = require_shared_data(f"{name}.nii.gz")
    with pytest.raises(InputError, match="looks like a T1 scan"):
        inspect_reference_image("template", path)
    t1 = Volume.read(path)
    assert list_t1_errors(t1.with_values(t1.values / t1.values.max())) == []
