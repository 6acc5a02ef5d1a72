"""Irrational constants, to more digits than any reference needs."""

from fractions import Fraction
from math import isqrt

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")


def square_root(value: Fraction | int) -> Fraction:
    return Fraction(isqrt(int(value * 4**256)), 2**256)


SQRT_HALF = square_root(Fraction(1, 2))
SQRT_2_OVER_PI = square_root(2 / PI)
