"""Scripts to read and copy. They are not installed with the package."""
