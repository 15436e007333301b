"""What writes models and test cases."""
