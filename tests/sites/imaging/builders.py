"""Small DICOM files whose right reading is known."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

PHANTOM = np.arange(4 * 5 * 6, dtype=np.uint16).reshape(4, 5, 6)
"""x, y, z in RAS. No two voxels are equal, so every flip and swap shows."""
SPACING = (1.0, 2.0, 3.0)
RAMP = np.arange(0, 1200, 100, dtype=np.uint16).reshape(3, 4)
AXIAL = [1, 0, 0, 0, 1, 0]


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def image(pixels, photometric="MONOCHROME2", **attributes):
    dataset = item(
        SOPClassUID=uid.SecondaryCaptureImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="1.2.3",
        Modality="OT",
    )
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
    dataset.update(attributes)
    return dataset


def encapsulated(dataset, frames, syntax):
    dataset.PixelData = encapsulate(frames)
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def slices(volume=PHANTOM, plane="axial", **attributes):
    """The volume cut as a scanner would: DICOM's axes run to the left, the back and the head."""
    orientation, spacing, axis, step, cut = {
        "axial": (AXIAL, [2, 1], 2, (0, 0, 3), lambda s: s[::-1, ::-1].T),
        "coronal": ([1, 0, 0, 0, 0, -1], [3, 1], 1, (0, -2, 0), lambda s: s[::-1, ::-1].T),
        "sagittal": ([0, 1, 0, 0, 0, -1], [3, 2], 0, (-1, 0, 0), lambda s: s[::-1, ::-1].T),
    }[plane]
    return [
        image(
            cut(volume.take(k, axis)),
            Modality="CT",
            ImageOrientationPatient=orientation,
            ImagePositionPatient=[k * part for part in step],
            PixelSpacing=spacing,
            **attributes,
        )
        for k in range(volume.shape[axis])
    ]


def save_all(datasets, folder, prefix="IM"):
    """File names and instance numbers are shuffled: neither gives the order."""
    numbers = np.random.default_rng(0).permutation(len(datasets)).tolist()
    for number, dataset in zip(numbers, datasets, strict=True):
        dataset.setdefault("InstanceNumber", number)
        save(dataset, folder / f"{prefix}{number}")
    return folder


def enhanced(datasets):
    """Classic slices as the frames of one file."""
    return image(
        np.stack([dataset.pixel_array for dataset in datasets]),
        SOPClassUID=uid.EnhancedCTImageStorage,
        Modality="CT",
        SharedFunctionalGroupsSequence=[
            item(
                PlaneOrientationSequence=[
                    item(ImageOrientationPatient=datasets[0].ImageOrientationPatient)
                ],
                PixelMeasuresSequence=[item(PixelSpacing=datasets[0].PixelSpacing)],
            )
        ],
        PerFrameFunctionalGroupsSequence=[
            item(
                PlanePositionSequence=[item(ImagePositionPatient=one.ImagePositionPatient)],
                FrameContentSequence=[
                    item(TemporalPositionIndex=one.get("TemporalPositionIdentifier", 1))
                ],
                PixelValueTransformationSequence=[
                    item(
                        RescaleSlope=one.get("RescaleSlope", 1),
                        RescaleIntercept=one.get("RescaleIntercept", 0),
                    )
                ],
            )
            for one in datasets
        ],
    )
