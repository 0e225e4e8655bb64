"""What `kt-moe bench` times."""
