"""The DICOM SEG that `predict` writes, as highdicom reads it."""

import highdicom as hd
import numpy as np
import pytest
from pydicom import uid

from fedsim.errors import InputError
from sites.catalogue.case import Case
from sites.imaging import read_scan
from sites.inference.predict.outputs import OutputFolder
from sites.inference.predict.seg import NoSegError
from tests.sites.cases.test_masks import read_site
from tests.sites.cases.test_segments import ANATOMY, LABELS, PLANES, STUDY, cut
from tests.sites.imaging import builders

NAMES = ["leber", "läsion"]


@pytest.fixture
def write(tmp_path):
    def seg(name, mask=LABELS):
        case = Case(str(tmp_path / name), "")
        folder = OutputFolder(tmp_path / "out", [case])
        return folder.write_seg(case, read_scan(case.file), mask, NAMES)

    return seg


@pytest.mark.parametrize("plane", PLANES)
@pytest.mark.parametrize("tilt", [0, 0.5])
def test_each_frame_refers_to_the_slice_that_it_was_drawn_on(tmp_path, write, plane, tilt):
    patient = {"SpecificCharacterSet": "ISO_IR 144", "PatientName": "Тест^Тест"}
    sources = builders.slices(ANATOMY, plane, **STUDY | patient)
    for number, source in enumerate(sources):
        shear = tilt * number * np.array(source.ImageOrientationPatient[3:])
        source.ImagePositionPatient = [*(source.ImagePositionPatient + shear)]
        del source.PatientSex, source.AccessionNumber
    builders.save_all(sources, tmp_path / "scan")
    seg = hd.seg.segread(path := write("scan"))
    drawn = seg.get_pixels_by_source_instance(
        [source.SOPInstanceUID for source in sources],
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    assert np.array_equal(drawn, cut(LABELS, plane))
    assert [each.SegmentLabel for each in seg.SegmentSequence] == NAMES
    assert (seg.StudyInstanceUID, seg.PatientName) == ("1.2.4", "Тест^Тест")
    assert np.array_equal(read_site(tmp_path, "scan", [str(path)])[1], LABELS)


def test_the_frames_of_one_file_may_lie_in_any_order(tmp_path, write):
    slices = builders.slices(ANATOMY)
    source = builders.enhanced([slices[k] for k in (3, 0, 1, 7, 2, 6, 5, 4)])
    source.update(STUDY | {"SOPClassUID": uid.EnhancedCTImageStorage})
    builders.save(source, tmp_path / "scan")
    assert np.array_equal(read_site(tmp_path, "scan", [str(write("scan"))])[1], LABELS)


def test_a_picture_gets_one_and_a_loop_or_a_bare_series_says_why_not(tmp_path, write):
    study, pixels = {"StudyInstanceUID": "1.2.4"}, cut(ANATOMY)
    builders.save(builders.image(pixels[2], **study), tmp_path / "picture")
    seg = write("picture", mask := np.uint8(cut(LABELS)[2]))
    assert np.array_equal(read_site(tmp_path, "picture", [str(seg)])[1], mask)
    builders.save(builders.image(pixels, **study), tmp_path / "loop")
    builders.save_all(builders.slices(ANATOMY), tmp_path / "bare")
    with pytest.raises(NoSegError, match="it is a loop"):
        write("loop", cut(LABELS))
    with pytest.raises(NoSegError, match=r"incomplete .*StudyInstanceUID"):
        write("bare")


def test_the_same_mask_is_left_as_it_is_and_another_replaces_nothing(tmp_path, write):
    builders.save_all(builders.slices(ANATOMY, **STUDY), tmp_path / "scan")
    before = write("scan", 0 * LABELS).read_bytes()
    assert write("scan", 0 * LABELS).read_bytes() == before
    with pytest.raises(InputError, match="exists already"):
        write("scan")
    assert not hd.seg.segread(tmp_path / "out" / "scan.seg.dcm").pixel_array.any()
