"""Running a bundle. Nothing here imports PyTorch or the export libraries."""
