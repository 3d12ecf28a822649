"""Pickles from the first release look for this class here."""

from gradserve.http.destination import Destination

__all__ = ["Destination"]
