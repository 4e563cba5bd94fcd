"""The checker: finds the kernel that is wrong."""
