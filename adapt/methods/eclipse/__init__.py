"""ECLIPSE: the method, and its decoder with a group of prompts for each step."""

from adapt.methods.eclipse.method import Eclipse

__all__ = ["Eclipse"]
