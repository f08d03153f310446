from jaxreg.solvers.metric import MAX_HESSIAN_SIZE  # noqa: F401
