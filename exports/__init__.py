"""A plan as DICOM and other files."""
