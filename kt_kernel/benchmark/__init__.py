"""What `kt-moe bench`, `verify` and `doctor` measure."""
