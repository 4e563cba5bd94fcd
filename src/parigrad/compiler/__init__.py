"""Graph to plan, one pure pass a file."""
