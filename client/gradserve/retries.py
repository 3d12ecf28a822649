"""Pickles from the first release look for this class here."""

from gradserve.http.retries import Retries

__all__ = ["Retries"]
