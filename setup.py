"""Packaging is declared in pyproject.toml; this file is for tools that require a setup.py."""

from setuptools import setup

setup()
