"""Checks a request's steps, and builds the program that they describe."""
