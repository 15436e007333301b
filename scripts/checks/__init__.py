"""Checks that need more than `cargo test`."""
