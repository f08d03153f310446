"""Time jaxreg beside other libraries at equal accuracy: ``python -m benchmarks --help``."""
