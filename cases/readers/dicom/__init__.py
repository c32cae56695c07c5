"""DICOM exports: images, structure sets and plans."""
