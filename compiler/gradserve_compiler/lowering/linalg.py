"""Collects the lowerings of linear algebra."""

from gradserve_compiler.lowering import factorisations, products

LOWERINGS = products.LOWERINGS | factorisations.LOWERINGS
