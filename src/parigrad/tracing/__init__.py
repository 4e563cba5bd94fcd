"""The tracer, and the guards that decide whether a trace still holds."""
