"""Seeded faults, planted in the kernels of real plans to see whether `pg.check` finds them."""
