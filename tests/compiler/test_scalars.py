"""A thread's code merges operations that are equal, and no others."""

import math

from gradserve_compiler.codegen.scalars import F4, Code


def test_operations_are_merged_whatever_the_order_of_commuting_operands():
    code = Code(100)
    x, y = (code.pure("literal", (), F4, slot) for slot in range(2))
    assert x * y is y * x
    assert x + 2 is x + 2.0
    assert x - y is not y - x


def test_the_two_zeros_stay_apart():
    x = Code(100).pure("literal", (), F4, 0)
    products = [x * zero for zero in (0.0, -0.0, 0, -0.0)]
    assert [math.copysign(1, each.arguments[1].detail) for each in products] == [1, -1, 1, -1]
