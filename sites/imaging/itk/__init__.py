"""NRRD and MetaImage, which ITK and 3D Slicer write: a header of text, and then the voxels."""
