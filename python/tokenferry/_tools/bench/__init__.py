"""What `tokenferry bench` runs."""
