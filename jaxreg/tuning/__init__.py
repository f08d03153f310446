"""Choosing a penalty: paths and cross-validation."""
