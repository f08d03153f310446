"""Many fits of one data set: the bootstrap, permutation tests and screening."""
