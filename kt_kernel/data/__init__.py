"""From the files and data sets of `kt-moe train` to examples on disk, a piece at a time."""
