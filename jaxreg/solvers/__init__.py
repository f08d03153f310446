"""The solvers. They see a model through its family, and the data through passes over blocks."""
