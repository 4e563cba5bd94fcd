"""Float64 arithmetic that carries a bound on what rounding may do to each value."""
